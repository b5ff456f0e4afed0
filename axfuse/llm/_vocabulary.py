"""A tokenizer, made from the vocabulary in a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from axfuse import Error
from axfuse.llm._text import Text


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words, before it merges their bytes."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    marks_start: bool = False
    composes: bool = False  # a letter and its accent become one character


_ENDINGS, _SPACES = "'s|'t|'re|'ve|'m|'ll|'d", r"\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default gpt-2 olmo": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting((_LLAMA3,), whole_words=True, marks_start=True),
        "dbrx smaug-bpe": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((rf"{_WORDS}|\p{{N}}|{_REST}",), composes=True),
        "tekken": _Splitting((_TEKKEN,), whole_words=True, marks_start=True),
    }.items()
    for name in names.split()
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ENDS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>")


def stop_tokens(settings: Mapping[str, Any]) -> frozenset[int]:
    """A file names one or two, where a model may have been trained with more."""
    own = _own(settings)
    named = [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own]
    return frozenset([*named, *(number for number, token in enumerate(own.get("tokens", ())) if token in _ENDS)])


def text_of(settings: Mapping[str, Any]) -> Text:
    own = _own(settings)
    if "tokens" not in own:
        raise Error("the file has no vocabulary, so this model takes ids and no text.")
    if own.get("model") not in ("gpt2", "llama"):
        raise Error(f'the file has the tokenizer {own.get("model")!r}, but axfuse knows only "gpt2" and "llama".')
    try:
        tokenizer, marks_start = _byte_level(own) if own["model"] == "gpt2" else (_sentence_piece(own), True)
        _add_whole_tokens(tokenizer, own)
        marks = {name: own["tokens"][own[f"{name}_id"]] for name in ("bos_token", "eos_token") if f"{name}_id" in own}
    except Error:
        raise
    except Exception as error:  # the tokenizers package has no class of its own
        raise Error(f"the file's vocabulary is damaged: {error}") from None
    if own.get("add_bos_token", marks_start) and "bos_token" in marks:
        start = [("start", own["bos_token_id"])]
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=start)
    return Text(tokenizer, settings.get("tokenizer.chat_template"), marks)


def _own(settings: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


def _byte_level(own: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    if (splitting := _SPLITTINGS.get(own.get("pre", "default"))) is None:
        raise Error(f"the file has the pre-tokenizer {own['pre']!r}, but axfuse knows only {', '.join(_SPLITTINGS)}.")
    numbers = {token: number for number, token in enumerate(own["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in own.get("merges", ())]
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.marks_start


def _sentence_piece(own: Mapping[str, Any]) -> Tokenizer:
    """Any two neighbours merge if together they are a token, and the token with the highest score goes first."""
    tokens = own["tokens"]
    numbers = {token: number for number, token in enumerate(tokens)}
    scores = own.get("scores", [0] * len(tokens))
    best_first = sorted(numbers, key=lambda token: -scores[numbers[token]])
    halves = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in numbers and right in numbers]
    unknown = tokens[own.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if own.get("add_space_prefix", True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _add_whole_tokens(tokenizer: Tokenizer, own: Mapping[str, Any]) -> None:
    """These are found in a text before it is cut into words. Those that control the model are not shown."""
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=bool(kind != TokenType.USER_DEFINED))
            for token, kind in zip(own["tokens"], own.get("token_type", ()))
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
