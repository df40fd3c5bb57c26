"""Chats with a language model that Optimum has exported. Each line of the input is a message.

optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python chat.py smollm2
"""

import sys
from collections.abc import Iterator

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import propfan

MOST_TOKENS = 200


def generate(context: propfan.Context, prompt: list[int], end: int) -> Iterator[int]:
    """The likeliest token, again and again. The cache stays on the device and grows in place."""
    context.reset()
    new, total = prompt, len(prompt)
    for _ in range(MOST_TOKENS):
        inputs = {"input_ids": [new], "position_ids": [list(range(total - len(new), total))]}
        logits = context.run(inputs | {"attention_mask": np.ones((1, total), np.int64)})["logits"]
        new, total = [int(logits[0, -1].argmax())], total + 1
        if new[0] == end:
            return
        yield new[0]


def main(folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    context = propfan.build(f"{folder}/model.onnx").make_context()
    context.carry_cache()
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        reply, printer = [], TextStreamer(tokenizer)
        for token in generate(context, prompt, tokenizer.eos_token_id):
            reply.append(token)
            printer.put(np.array([token]))
        printer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(reply)})


if __name__ == "__main__":
    main(sys.argv[1])
