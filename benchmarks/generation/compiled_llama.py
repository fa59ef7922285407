"""PyTorch's fastest form of a Llama's step on a GPU."""

import os
from collections.abc import Callable
from typing import Any

from benchmarks.generation.llamas import EPSILON, HEAD, ROTARY_BASE, Llama
from benchmarks.gpu.runners import GpuRunner
from benchmarks.gpu.turns import GpuTurns


class CompiledLlama(GpuRunner):
    """A cache of fixed size, merged projections, coordinate-descent tuning and a CUDA graph."""

    def __init__(self, llama: Llama, context: int) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"  # Every runner compiles at once.
        import torch

        super().__init__()
        torch.set_grad_enabled(False)
        self._step, self._context = step_of(llama, context, "cuda"), context
        self._token, self._position = (torch.tensor([x], device="cuda") for x in (5, context - 1))

    def build(self, lock_path: str) -> None:
        """The first run after the compilation tunes kernels, so it holds the lock."""
        import torch
        import torch._dynamo
        import torch._inductor.config

        torch._inductor.config.coordinate_descent_tuning = True
        compiled = torch.compile(self._step)
        with GpuTurns(lock_path) as turns:
            torch._dynamo.on_compile_end(lambda *_: turns.take())
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                for _ in range(3):
                    compiled(self._token, self._position)
            torch.cuda.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self.stream):
                self._chosen = compiled(self._token, self._position)

    def replay(self) -> None:
        self._graph.replay()

    def tokens(self, prompt: list[int]) -> list[int]:
        """Greedy decoding until the cache is full. That leaves the last position to be timed."""
        text = [*prompt]
        for position in range(self._context):
            self._token.fill_(text[position])
            self._position.fill_(position)
            self.replay()
            if position + 1 >= len(prompt):
                text.append(int(self._chosen))
        return text[len(prompt) :]


def step_of(llama: Llama, context: int, device: str) -> Callable[[Any, Any], Any]:
    """A function from a token and its position to the likeliest next token."""
    import torch
    from torch.nn.functional import linear, rms_norm, silu

    width, heads, kv_heads = llama.hidden_size, llama.num_attention_heads, llama.num_key_value_heads
    model = llama.module().model.to(device)

    def merged(*parts: Any) -> Any:
        return torch.cat([part.weight for part in parts])

    blocks = [
        (
            merged(x.self_attn.q_proj, x.self_attn.k_proj, x.self_attn.v_proj),
            merged(x.self_attn.o_proj),
            merged(x.mlp.gate_proj, x.mlp.up_proj),
            merged(x.mlp.down_proj),
            merged(x.input_layernorm),
            merged(x.post_attention_layernorm),
        )
        for x in model.layers
    ]
    table, last = merged(model.embed_tokens), merged(model.norm)
    caches = [[table.new_zeros(1, kv_heads, context, HEAD) for _ in "kv"] for _ in blocks]
    speeds = ROTARY_BASE ** (-torch.arange(0, HEAD, 2, device=device) / HEAD)
    angles = torch.outer(torch.arange(context, device=device), speeds.repeat(2))
    cosines, sines = angles.cos().half(), angles.sin().half()

    def step(token: Any, position: Any) -> Any:
        x, cos, sin = table[token], cosines[position], sines[position]
        visible = (torch.arange(context, device=device) <= position)[None]

        def turned(t: Any) -> Any:
            return t * cos + torch.cat([-t[..., HEAD // 2 :], t[..., : HEAD // 2]], -1) * sin

        for (qkv, out, up, down, first, second), (keys, values) in zip(blocks, caches, strict=True):
            projected = linear(rms_norm(x, (width,), first, EPSILON), qkv).view(1, -1, 1, HEAD)
            q, k, v = projected.split([heads, kv_heads, kv_heads], 1)
            keys[:, :, position], values[:, :, position] = turned(k), v
            scores = turned(q).view(1, kv_heads, -1, HEAD) @ keys.mT
            weights = (scores.masked_fill(~visible, -torch.inf) / HEAD**0.5).softmax(-1)
            x = x + linear((weights @ values).view(1, width), out)
            gate, value = linear(rms_norm(x, (width,), second, EPSILON), up).chunk(2, -1)
            x = x + linear(silu(gate) * value, down)
        return linear(rms_norm(x, (width,), last, EPSILON), table).argmax(-1)

    return step
