"""Tokenizers from GGUF files, streaming, and chat templates."""

import dataclasses

import pytest
from gguf import TokenType

import axfuse as af
from axfuse import llm
from axfuse.llm._vocabulary import text_of

SAMPLES = ["", " two  spaces\n\n\tand 12345", "It's naïve: 日本語 🙂👩‍👩‍👧", "<s>user\nhi</s>", "a\x00b\r\n"]


def vocabulary(**own):
    return text_of({f"tokenizer.ggml.{key}": value for key, value in own.items()})


@pytest.fixture
def sentence_piece():
    words = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁abc": -4}
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL] + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(words)
    return vocabulary(
        model="llama", tokens=tokens, token_type=kinds, scores=[0] * 258 + [*words.values()], bos_token_id=1
    )


def test_a_gguf_file_has_the_tokenizer_of_its_folder(tiny, llama, tmp_path):
    model = llm.load(tiny().as_gguf(tmp_path / "model.gguf"))
    for text in SAMPLES:
        assert model.encode(text) == llama.encode(text)
        assert model.decode(model.encode(text)) == text.replace("<s>", "").replace("</s>", "")
    assert list(model.chat().ask("Hello", 5)) == list(llama.chat().ask("Hello", 5))


def test_sentence_piece_merges_by_score_and_falls_back_on_bytes(sentence_piece):
    def tokens(text):
        return " ".join(map(sentence_piece.tokenizer.id_to_token, sentence_piece.encode(text)))

    assert tokens("abc cabc ab") == "<s> ▁abc ▁ c a bc ▁ ab"
    assert tokens("aé") == "<s> ▁a <0xC3> <0xA9>"
    assert sentence_piece.decode(sentence_piece.encode(" abc é")) == " abc é"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M|Ġ12345|Ġ(|camelCase|)|Ċ"),
        ("smollm", "I|'|M|Ġ|1|2|3|4|5|Ġ(|camelCase|)|Ċ"),
        ("llama-bpe", "I|'M|Ġ|123|45|Ġ(|camelCase|)Ċ"),
        ("qwen2", "I|'M|Ġ|1|2|3|4|5|Ġ(|camelCase|)Ċ"),
        ("tekken", "I|'M|Ġ|1|2|3|4|5|Ġ(|camel|Case|)Ċ"),
    ],
)
def test_pre_tokenizers(pre, words):
    splitter = vocabulary(model="gpt2", pre=pre, tokens=["a"]).tokenizer.pre_tokenizer
    assert "|".join(word for word, _ in splitter.pre_tokenize_str("I'M 12345 (camelCase)\n")) == words


@pytest.mark.parametrize(
    ("own", "message"),
    [({"model": "bert"}, "'bert'"), ({"pre": "novel"}, "'novel'"), ({"merges": ["x y"]}, "vocabulary is damaged")],
)
def test_unknown_tokenizers(own, message):
    with pytest.raises(af.Error, match=message):
        vocabulary(**{"model": "gpt2", "tokens": ["a"], **own})


def test_streaming_never_splits_a_character(llama, sentence_piece):
    for text in (llama._text(), sentence_piece):
        before = text.encode("日本語🙂c")
        ids = text.encode("日本語🙂c abc é<s> 🙂語")[len(before) :]
        pieces = list(text.pieces(ids, after=before))
        assert "".join(pieces).split() == ["abc", "é", "🙂語"] and pieces[0][0] == " " and pieces[-2:] == ["🙂", "語"]
        assert list(text.pieces(ids[:-1], after=before)) == pieces[:-1]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for %}", "template failed"),
    ],
)
def test_templates_run_in_a_sandbox(llama, template, message):
    with pytest.raises(af.Error, match=message):
        dataclasses.replace(llama._text(), template=template).conversation([{"role": "user", "content": "Hi"}])
