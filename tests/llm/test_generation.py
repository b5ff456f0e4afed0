"""Sampling, stopping, conversations and the command."""

import io
import itertools
import json
import re
import shutil
from functools import partial

import numpy as np
import pytest

import axfuse as af
from axfuse import llm
from axfuse.llm import _decoder, _sampling
from axfuse.tools.cli import main


def test_two_answers_take_turns(llama, ids):
    prompts = ids[:5], ids[:3] + ids[20:30]
    alone = [list(llama.generate(prompt, 6, ignore_eos=True)) for prompt in prompts]
    together = zip(*(llama.generate(prompt, 6, ignore_eos=True) for prompt in prompts))
    assert list(map(list, zip(*together))) == alone


def test_it_stops_before_a_token_that_ends_a_text(tiny, llama, ids, tmp_path):
    written = list(llama.generate(ids[:5], 8, ignore_eos=True))
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, written[4]]}))
    model = llm.load(folder)
    assert list(model.generate(ids[:5], 8)) == written[: written.index(written[4])]
    assert list(model.generate(ids[:5], 8, ignore_eos=True)) == written
    assert list(model.generate(ids[:5], 0)) == []


@pytest.mark.parametrize(
    "limits", [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"top_k": 3}, {"top_p": 0.6}))], ids=str
)
def test_tokens_are_drawn_with_their_probabilities(llama, ids, limits):
    shares = np.exp(llama.logits(ids[:1])[0] / 0.6)
    order = np.argsort(-shares)
    before = np.cumsum(shares[order]) - shares[order]
    kept = order[before < limits.get("top_p", 1) * shares.sum()][: limits.get("top_k")]
    drawn = [next(llama.generate(ids[:1], 1, 0.6, True, seed=seed, **limits)) for seed in range(600)]
    assert set(drawn) <= set(kept)
    assert (
        np.abs(np.bincount(drawn, minlength=len(shares))[kept] / 600 - shares[kept] / shares[kept].sum()).max() < 0.06
    )


def test_a_seed_repeats_an_answer(llama, ids):
    first, again, other = (list(llama.generate(ids[:5], 10, 1.0, True, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_text_is_what_the_ids_spell(llama):
    written = list(llama.generate(llama.encode("A list"), 30))
    answer = llama.generate("A list", 30)
    assert "".join(answer) == llama.decode(written).rstrip("\ufffd")
    assert answer.tokens == len(written) and answer.tokens_per_second > 0


def test_a_conversation_goes_on_from_what_was_said(llama):
    chat, said = llama.chat(system="Be brief."), "<s>system\nBe brief.</s>"
    for question, pieces in (("One?", None), ("Two?", 2), ("Three?", None)):
        answer = "".join(itertools.islice(chat.ask(question, 8), pieces))
        said += f"<s>user\n{question}</s><s>assistant\n"
        assert answer and chat.messages[-1] == {"role": "assistant", "content": answer}
        assert continuation(llama, said).startswith(answer)
        said += answer + "</s>"
    with pytest.raises(af.Error, match="context holds only"):
        chat.ask("1" * llama.context)
    assert len(chat.messages) == 7


def continuation(model, prompt):
    return model.decode(list(model.generate(model.encode(prompt), 8)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [2] * 1201}, "1201 tokens, but the model's context holds only 1200"),
        ({"prompt": [320]}, "not in the model's vocabulary"),
        ({"prompt": [-1]}, "not in the model's vocabulary"),
        ({"prompt": [[2, 3]]}, "flat list of integers"),
        ({"prompt": [2.5]}, "flat list of integers"),
        ({"prompt": "caf\udce9"}, "not valid Unicode"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(llama, arguments, message):
    with pytest.raises(af.Error, match=message):
        llama.generate(**{"prompt": [2], **arguments})


def test_the_command(tiny, llama, capsys):
    assert main(["chat", str(tiny().folder), "--prompt", "Hello", "--max-tokens", "9"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "".join(llama.chat().ask("Hello", 9)) + "\n"
    assert re.search(r"9 tokens, [\d.]+ tokens a second\n$", printed.err)


def test_a_terminal_shows_progress(tiny, capsys, monkeypatch):
    arguments = ["chat", str(tiny().folder), "--prompt", "Hello", "--max-tokens", "1"]
    assert main(arguments) == 0 and capsys.readouterr().err.count("\n") == 1
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    assert main(arguments) == 0 and re.search("Loading: .*Compiling: ", terminal.getvalue(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [False, True])
def test_the_command_answers_each_line(tiny, llama, terminal, capsys, monkeypatch):
    lines = io.StringIO("One?\n\n" + ("1" * 2000 + "\n") * terminal + "Two?\n")
    lines.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", lines)
    assert main(["chat", str(tiny().folder), "--max-tokens", "5"]) == 0
    chat, printed = llama.chat(), capsys.readouterr()
    assert all("".join(chat.ask(question, 5)) in printed.out for question in ("One?", "Two?"))
    assert printed.err.count("tokens a second") == 2 and ("context holds only" in printed.err) == terminal


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_running_ahead_on_a_gpu_changes_no_token(tiny, gpu_skeleton, ids, temperature, monkeypatch):
    """The cache grows, the random numbers run out, and another text takes turns."""
    monkeypatch.setattr(_decoder, "_FIRST_CAPACITY", 32)
    monkeypatch.setattr(_sampling, "_CHANCES", 7)
    model = llm.load(tiny().folder, device=gpu_skeleton)
    answers = [partial(model.generate, prompt, 30, temperature, True, seed=3) for prompt in (ids[:5], ids[9:11])]
    ahead = [list(answer()) for answer in answers]
    assert list(map(list, zip(*zip(*(answer() for answer in answers))))) == ahead
    monkeypatch.setattr(_decoder.Decoder, "_cache_to_go_on", lambda *_: None)
    monkeypatch.setattr(_sampling, "_CHANCES", 256)
    model = llm.load(tiny().folder, device=gpu_skeleton)
    assert list(model.generate(ids[:5], 30, temperature, True, seed=3)) == ahead[0]
