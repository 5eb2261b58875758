"""The routers and experts of tiny checkpoints, in each layout that is published."""

import numpy as np

MODEL_TYPES = ("qwen3_moe", "granitemoe", "gpt_oss")
#: MXFP4's sixteen values, as the OCP's specification lists E2M1.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def mixture_tensors(config, rng, layout=None):
    """One layer's. `layout` is "fused" for transformers' own, or "mxfp4"; else it is the publisher's."""
    hidden, count = config["hidden_size"], config.get("num_experts") or config["num_local_experts"]
    width = config.get("moe_intermediate_size", config["intermediate_size"])

    def matrix(*shape):
        return rng.normal(0, shape[-1] ** -0.5, shape)

    router, gate_up = matrix(count, hidden), matrix(count, 2 * width, hidden)
    down = matrix(count, hidden, width)
    match config["model_type"], layout:
        case "gpt_oss", _:
            return _gpt_oss(config, rng, router, gate_up, down, packed=layout == "mxfp4")
        case "granitemoe", "fused":
            names = ("router.weight", "experts.gate_up_proj", "experts.down_proj")
        case "granitemoe", _:
            names = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
        case _, "fused":
            names = ("gate.weight", "experts.gate_up_proj", "experts.down_proj")
        case _:
            kinds = {"gate": gate_up[:, :width], "up": gate_up[:, width:], "down": down}
            return {"mlp.gate.weight": router} | {
                f"mlp.experts.{n}.{kind}_proj.weight": kinds[kind][n] for n in range(count) for kind in kinds
            }
    block = "mlp" if config["model_type"] == "qwen3_moe" else "block_sparse_moe"
    return {f"{block}.{name}": values for name, values in zip(names, (router, gate_up, down), strict=True)}


def _gpt_oss(config, rng, router, gate_up, down, packed):
    """Gate and up have a spread of about 5, so that the clamp at 7 acts on many."""
    heads, size = config["num_attention_heads"], config["head_dim"]
    kv = config["num_key_value_heads"] * size
    biases = {"q": heads * size, "k": kv, "v": kv, "o": config["hidden_size"]}
    tensors = {f"self_attn.{x}_proj.bias": rng.normal(0, 0.1, length) for x, length in biases.items()}
    tensors["self_attn.sinks"] = rng.normal(2, 1, heads)
    tensors |= {"mlp.router.weight": router, "mlp.router.bias": rng.normal(0, 0.3, len(router))}
    for kind, values, gain in ("gate_up", gate_up, 5), ("down", down, 1 / 16):
        name, (count, rows, cols) = f"mlp.experts.{kind}_proj", values.shape
        tensors[f"{name}_bias"] = rng.normal(0, min(gain, 1), (count, rows))
        if packed:
            middle = 127 + round(np.log2(gain * cols**-0.5 / E2M1.std()))
            tensors[f"{name}_blocks"] = rng.integers(256, size=(count, rows, cols // 32, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = rng.integers(
                middle - 1, middle + 1, (count, rows, cols // 32), np.uint8
            )
        else:
            tensors[name] = (values * gain).swapaxes(1, 2)
    return tensors
