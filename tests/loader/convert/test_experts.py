"""Converting mixtures of experts. The tests against the peers check the logits."""

import tracemalloc

import gguf
import numpy as np
import pytest

from monokernel.errors import MonokernelError
from monokernel.loader.convert.conversion import convert
from monokernel.loader.model import load_model
from tests.loader.convert.checkpoints import tiny_checkpoint
from tests.loader.convert.mixtures import E2M1
from tests.loader.convert.test_convert import dense
from tests.loader.test_llama_cpp import MXFP4, OTHER_FAMILIES

SMALL = {"hidden_size": 64, "num_hidden_layers": 1}
QWEN, GRANITE, GPT_OSS = (OTHER_FAMILIES[name] | SMALL for name in ("qwen3moe", "granitemoe", "gpt-oss"))
PACKED = MXFP4 | SMALL
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def converted(tmp_path):
    def run(options, type="F32"):
        tensors = tiny_checkpoint(tmp_path / "source", **options)
        return tensors, convert(tmp_path / "source", tmp_path / "m.gguf", type)

    return run


def types_in(path):
    return {
        tensor.name.removeprefix("blk.0."): tensor.tensor_type.name
        for tensor in gguf.GGUFReader(path).tensors
    }


def test_separate_experts_are_stacked_in_the_order_of_their_numbers(converted):
    tensors, path = converted(QWEN | {"num_experts": 12, "shards": 3})
    written = dense(path)
    for kind in "gate", "up", "down":
        each = [tensors[f"{EXPERTS}.{n}.{kind}_proj.weight"] for n in range(12)]
        np.testing.assert_array_equal(written[f"blk.0.ffn_{kind}_exps.weight"], each)


@pytest.mark.parametrize("options", [QWEN, GRANITE], ids=["qwen3moe", "granitemoe"])
def test_transformers_own_layout_gives_the_same_file(converted, options):
    published = converted(options)[1].read_bytes()
    assert converted(options | {"layout": "fused"})[1].read_bytes() == published


@pytest.mark.parametrize(("type", "others"), [(None, "Q8_0"), ("Q4_0", "Q4_0"), ("F16", "F16")])
def test_mxfp4_experts_keep_their_type_and_values(converted, type, others):
    tensors, path = converted(PACKED, type)
    written, types = dense(path), types_in(path)
    for ours, theirs, rows in (
        ("gate", "gate_up", np.s_[::2]),
        ("up", "gate_up", np.s_[1::2]),
        ("down", "down", np.s_[:]),
    ):
        blocks, scales = (tensors[f"{EXPERTS}.{theirs}_proj_{x}"][:, rows] for x in ("blocks", "scales"))
        values = E2M1[np.stack([blocks & 15, blocks >> 4], -1)] * 2.0 ** (scales[..., None, None] - 127.0)
        name = f"ffn_{ours}_exps.weight"
        np.testing.assert_array_equal(written[f"blk.0.{name}"], values.reshape(*blocks.shape[:2], -1))
        assert types[name] == "MXFP4"
    assert types["attn_q.weight"] == others
    assert types["ffn_gate_inp.weight"] == types["ffn_up_exps.bias"] == "F32"


def test_a_folder_with_mxfp4_experts_loads_in_the_mix_that_ggml_org_publishes(tmp_path):
    tiny_checkpoint(tmp_path / "source", **PACKED)
    weights = load_model(tmp_path / "source").weights
    assert {matrix.type for matrix in [*weights.matrices, weights.embedding]} == {"MXFP4", "Q8_0", "F32"}


def test_float_experts_can_become_mxfp4(converted):
    tensors, path = converted(GPT_OSS, "MXFP4_MOE")
    before = tensors[f"{EXPERTS}.down_proj"].swapaxes(1, 2)
    assert types_in(path)["ffn_down_exps.weight"] == "MXFP4"
    assert (dense(path)["blk.0.ffn_down_exps.weight"] - before).std() < 0.15 * before.std()


def test_a_tied_gpt_oss_gets_the_head_that_llama_cpp_wants(converted):
    tensors, path = converted(GPT_OSS | {"tie_word_embeddings": True})
    np.testing.assert_array_equal(dense(path)["output.weight"], tensors["model.embed_tokens.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [QWEN, GRANITE, GPT_OSS, PACKED], ids=["separate", "fused", "gpt-oss", "mxfp4"]
)
def test_peak_memory_does_not_follow_the_models_size(tmp_path, options):
    sizes, peaks = [], []
    for count in 4, 4, 64:  # The first run imports.
        key = "num_experts" if "num_experts" in options else "num_local_experts"
        tiny_checkpoint(tmp_path / str(count), **options | {key: count, "hidden_size": 1024})
        tracemalloc.start()
        sizes.append(convert(tmp_path / str(count), tmp_path / "m.gguf", "Q4_0").stat().st_size)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (sizes[2] - sizes[1]) / 8


def changed(name, change):
    return {"edit": lambda tensors: tensors.update({name: change(tensors.get(name))})}


def without(name):
    return {"edit": lambda tensors: tensors.pop(name)}


BAD_MIXTURES = {
    "shared experts": GRANITE | {"shared_intermediate_size": 64},
    "norm_topk_prob": QWEN | {"norm_topk_prob": False},
    "dense layers among": QWEN | {"mlp_only_layers": [0]},
    "decoder_sparse_step": QWEN | {"decoder_sparse_step": 2},
    "9 for qwen3moe.expert_used_count": QWEN | {"num_experts_per_tok": 9},
    "swiglu_limit": GPT_OSS | {"swiglu_limit": 10.0},
    "layer_types": GPT_OSS | {"layer_types": ["full_attention"]},
    "truncate is true": GPT_OSS | {"rope_scaling": GPT_OSS["rope_scaling"] | {"truncate": True}},
    "truncate is false": QWEN | {"rope_scaling": GPT_OSS["rope_scaling"]},
    "already quantized": GPT_OSS | {"quantization_config": {"quant_method": "bitsandbytes"}},
    r"lacks the tensor .*experts\.3\.up_proj": QWEN | without(f"{EXPERTS}.3.up_proj.weight"),
    "lacks the tensor .*down_proj_scales": PACKED | without(f"{EXPERTS}.down_proj_scales"),
    r"experts\.9\.up_proj.*ignore": QWEN | changed(f"{EXPERTS}.9.up_proj.weight", lambda _: np.ones(4, "f4")),
    "gate_up_proj in the shape": GPT_OSS
    | changed(f"{EXPERTS}.gate_up_proj", lambda t: t.swapaxes(1, 2).copy()),
    "down_proj_scales that is not finite": PACKED | changed(f"{EXPERTS}.down_proj_scales", lambda t: t | 255),
    "down_proj_scales as BF16": PACKED | changed(f"{EXPERTS}.down_proj_scales", lambda t: t.astype("f4")),
    "down_proj that is not finite": GPT_OSS | changed(f"{EXPERTS}.down_proj", lambda t: t * np.nan),
}


@pytest.mark.parametrize("cause", BAD_MIXTURES)
def test_a_bad_mixture_is_refused_by_name(converted, cause):
    with pytest.raises(MonokernelError, match=cause):
        converted(BAD_MIXTURES[cause])
