"""Between text and ids: a tokenizer, a chat template, and streaming."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import jinja2.sandbox
from tokenizers import Tokenizer

from axfuse import Error

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LEAD_IN = 8  # ids, which is more than any character takes


@dataclass
class Text:
    tokenizer: Tokenizer
    template: str | None
    marks: Mapping[str, str]  # bos_token and eos_token, as a template spells them

    def encode(self, text: str, marked: bool = True) -> list[int]:
        """`marked` adds what the model expects at the start of a text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the text is not valid Unicode at character {error.start}. Is it in UTF-8?") from None
        return self.tokenizer.encode(text, add_special_tokens=marked).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def pieces(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Whole characters, as soon as their last byte has come. The ids before decide whether a space leads."""
        before, waiting = list(after[-_LEAD_IN:]), []
        while self.decode(before).startswith(_INCOMPLETE):
            del before[0]
        piece = ""
        for token in ids:
            waiting.append(token)
            piece = self.decode(before + waiting)[len(self.decode(before)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                before, waiting, piece = waiting, [], ""
        if piece := piece.rstrip(_INCOMPLETE):
            yield piece

    def conversation(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of these messages, up to where the next answer starts."""
        if not self.template:
            raise Error("the model has no chat template. Use an instruction-tuned one, or continue a plain text.")
        try:
            text = self._compiled.render(messages=messages, add_generation_prompt=True, **self.marks)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(f"the model's chat template failed: {error}") from None
        return self.encode(text, marked=False)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        return sandbox.from_string(self.template or "", {"raise_exception": _refuse, "strftime_now": time.strftime})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
