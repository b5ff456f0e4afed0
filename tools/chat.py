"""`axfuse chat`: talk with a language model."""

from __future__ import annotations

import argparse
import io
import sys
from contextlib import suppress

import axfuse as af
from axfuse import llm
from axfuse.llm._progress import Progress
from axfuse.tools.programs import add_device_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, or a Hugging Face name or folder")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and leave (default: answer each line of input)")
    parser.add_argument("--system", metavar="TEXT", help="tell the model how to behave")
    parser.add_argument("--plain", action="store_true", help="continue the text, without the model's chat template")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the most tokens in an answer")
    parser.add_argument("--temperature", type=float, default=0, help="above 0, draw tokens at random (default: 0)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw only from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1, metavar="P", help="and from the fewest with probability P")
    parser.add_argument("--seed", type=int, help="draw the same tokens in each run")
    parser.add_argument("--weights", metavar="FORMAT", help="convert the weights while loading, such as to q8_0")
    parser.add_argument("--precision", help="fp32 or int8 (default: int8 if the weights are quantised)")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> int:
    talk = _Talk(args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    if args.prompt is not None:
        talk.answer(args.prompt)
    elif sys.stdin.isatty():
        _converse(talk)
    else:
        for line in filter(None, map(str.strip, sys.stdin)):
            talk.answer(line)
    return 0


class _Talk:
    def __init__(self, args: argparse.Namespace) -> None:
        self._model = llm.load(args.model, args.weights, args.device, args.precision)
        self._write = self._model.generate if args.plain else self._model.chat(args.system).ask
        self._sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
        self._max_tokens, self._is_compiled = args.max_tokens, False

    def answer(self, text: str) -> None:
        answer = self._write(text, self._max_tokens, **self._sampling)
        if not self._is_compiled:  # now, so that the answer does not stall after its first word
            list(Progress(self._model.generate([0, 0], 2, ignore_eos=True, **self._sampling), "Compiling", total=2))
            self._is_compiled = True
        for piece in answer:
            print(piece, end="", flush=True)
        print(flush=True)
        print(f"{answer.tokens} tokens, {answer.tokens_per_second:.1f} tokens a second", file=sys.stderr)


def _converse(talk: _Talk) -> None:
    print("Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if not (line := input("> ").strip()):
                continue
            try:
                talk.answer(line)
            except KeyboardInterrupt:
                print()
            except af.Error as error:  # the conversation so far is kept
                print(f"axfuse: {error}", file=sys.stderr)
    print()
