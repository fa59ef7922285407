"""Rank sentences by how close they are in meaning to a query, with a published ONNX model.

    pip install huggingface_hub tokenizers
    python examples/rank_sentences.py [QUERY [SENTENCE ...]]

Downloads Xenova/all-MiniLM-L6-v2 (90 MB) from Hugging Face, and compiles the file as it is.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tempra

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my program run faster?"
SENTENCES = [
    "Let the dough rest overnight before you bake it.",
    "She ran the marathon in just under three hours.",
    "Profile the code, then optimize the slowest loop.",
    "The concert program lists two symphonies and an overture.",
    "Caching results saves the computer from doing the same work twice.",
]


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and their mask, padded only as far as the longest text."""
    # From tokenizers 1.0 on, a tokenizer is compiled before use.
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encodings = [encoder.encode(text) for text in texts]
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    longest = mask.sum(axis=1).max()
    return ids[:, :longest].copy(), mask[:, :longest].copy()


def embed(engine: tempra.Engine, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """One unit vector for each text: the direction of the mean of its tokens' vectors."""
    ids, mask = tokenize(tokenizer, texts)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    tokens = engine.run(feeds)["last_hidden_state"]
    sums = (tokens * mask[..., np.newaxis]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if one is usable")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    engine = tempra.build(model, device=args.device, precision=args.precision)

    # One engine serves any number of sentences, of any length.
    [query] = embed(engine, tokenizer, [args.query])
    similarities = embed(engine, tokenizer, args.sentences) @ query

    print(args.query)
    for index in similarities.argsort()[::-1]:
        print(f"{similarities[index]:6.2f}  {args.sentences[index]}")


if __name__ == "__main__":
    main()
