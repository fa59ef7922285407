"""Chat with SmolLM2 in 4 bits. The cache keeps the conversation, so no turn is read twice.

pip install 'tempra[generate]' onnxruntime-genai torch
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
    -o smollm2 -p int4 -e cpu --extra_options hf_token=false
python examples/chat.py smollm2
"""

import sys

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import tempra

folder = sys.argv[1]
tokenizer, engine = AutoTokenizer.from_pretrained(folder), tempra.build(f"{folder}/model.onnx")
state, printer = engine.state(capacity=4096), TextStreamer(tokenizer, skip_special_tokens=True)
messages, cached = [], ""

print("Type a message, or Ctrl-D to leave.")
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    new, reply = tokenizer.encode(text.removeprefix(cached), add_special_tokens=False), []
    for token in tempra.generate(engine, new, stop=tokenizer.eos_token_id, state=state):
        reply.append(token)
        printer.put(np.array([token]))
    printer.end()
    answer, cached = (
        tokenizer.decode(reply, skip_special_tokens=True),
        text + tokenizer.decode(reply),
    )
    messages.append({"role": "assistant", "content": answer})
