"""`tempra generate`, on folders in each exporter's layout."""

import io
import json

import onnx
import pytest

from support.commands import in_process, text_of
from support.exported_decoders import (
    GENAI,
    MERGED,
    WIDTH,
    WORDS,
    encoded,
    model_of,
    uncached_greedy,
)

transformers = pytest.importorskip("transformers")

# Two tokens are the halves of "é", and one is a terminal's escape.
PIECES = [*"abcdefghijklmnopqrs", "Ġ", "Ã", "©", "ě"]
TEMPLATE = "{% for x in messages %}{{ 's' if x.role == 'system' }}{{ x.content }} {% endfor %}"


def write_folder(folder, files, template=None):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(PIECES)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
    tokenizer.save_pretrained(folder)
    for name, contents in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if isinstance(contents, dict):
            path.write_text(json.dumps(contents))
        else:
            onnx.save(contents, path)
    return tokenizer


def printed(tokenizer, tokens):
    return tokenizer.decode(tokens).rstrip("\ufffd").replace("\x1b", "\\x1b") + "\n"


@pytest.fixture(autouse=True)
def shared_builds(tmp_path_factory, monkeypatch, private_cache):
    monkeypatch.setenv("TEMPRA_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "folder-builds"))
    monkeypatch.setenv("TEMPRA_BUILD_CACHE_MB", "50")


def test_it_answers_through_the_chat_template_until_the_folders_stop(tmp_path, monkeypatch):
    files = {"net.onnx": model_of(GENAI), "other.onnx": onnx.ModelProto()}
    tokenizer = write_folder(tmp_path, files, TEMPLATE)
    answer = uncached_greedy(GENAI, tokenizer.encode("sbad cab "), 12)
    stop = [*dict.fromkeys(answer)][-1]
    settings = {"eos_token_id": [WORDS + 1, stop], "decoder": {"filename": "net.onnx"}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": settings}))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"cab")))
    text = text_of("generate", tmp_path, "-", "--system", "bad", "--device", "cpu")
    assert text == printed(tokenizer, answer[: answer.index(stop)])


def test_a_character_of_two_tokens_is_whole_and_an_escape_is_spelled_out(tmp_path, monkeypatch):
    write_folder(tmp_path, {"onnx/model.onnx": model_of(GENAI)})
    monkeypatch.setattr("tempra.generation.folder.generate", lambda *_, **__: [20, 21, 19, 22, 0])
    assert text_of("generate", tmp_path, "a", "--device", "cpu") == "é \\x1ba\n"


def test_raw_text_is_continued_and_a_seed_repeats_it(tmp_path):
    tokenizer = write_folder(tmp_path, {"onnx/model_q4.onnx": model_of(GENAI)}, TEMPLATE)
    command = "generate", tmp_path, "cab", "--raw", "--max-new-tokens", 9, "--device", "cpu"
    greedy = text_of(*command, "--file", "model_q4.onnx")
    assert greedy == printed(tokenizer, uncached_greedy(GENAI, [2, 0, 1], 9))
    drawn = [text_of(*command, "--temperature", 9, "--seed", seed) for seed in (1, 1, 2)]
    assert greedy != drawn[0] == drawn[1] != drawn[2]


def test_the_prompt_goes_to_an_encoder_if_there_is_one(tmp_path):
    hidden = encoded("merged")["encoder_hidden_states"].reshape(5, WIDTH)
    encoder = "g (int64[b, n] input_ids) => (hidden) { hidden = Gather(table, input_ids) }"
    files = {
        "encoder_model.onnx": model_of(encoder, table=hidden),
        "decoder_model_merged.onnx": model_of(MERGED),
        "generation_config.json": {"decoder_start_token_id": 3},
    }
    tokenizer = write_folder(tmp_path, files)
    text = text_of("generate", tmp_path, "abcde", "--max-new-tokens", 6, "--device", "cpu")
    assert text == printed(tokenizer, uncached_greedy("merged", [3], 6))


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, [], "has no ONNX file"),
        ({"a.onnx": {}, "b.onnx": {}}, [], "--file must name one"),
        ({"onnx/model_q4.onnx": {}}, ["--file", "model_q8.onnx"], "model_q4.onnx"),
        ({"model.onnx": {}, "tokenizer.json": {}}, [], "tokenizer in"),
    ],
)
def test_a_folder_that_cannot_serve_says_why(tmp_path, files, options, message):
    write_folder(tmp_path, files)
    done = in_process("generate", tmp_path, "a", *options)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
