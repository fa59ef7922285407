"""`torch.compile(backend="tempra")` against PyTorch's own eager results."""

import copy
import importlib.metadata
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import tempra
from tempra.compat.torch import backend, exporting


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.backends.cudnn.allow_tf32 = False
    return request.param


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The calls of `tempra.build` in this test, which starts with nothing compiled."""
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(exporting, "build", spy := mock.Mock(wraps=exporting.build))
    with torch.no_grad():
        yield spy


def compiled(function, dynamic=None, fullgraph=True, **options):
    options = {"optimization_level": 0} | options
    return torch.compile(
        function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def agree(ours, eager, *arguments):
    assert_close(ours(*arguments), eager(*arguments), rtol=1e-4, atol=1e-5)


def network(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 5)).eval().to(device)


def test_the_entry_point_names_the_back_end():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tempra"):
        pytest.skip("Tempra is on the path, but not installed")
    model = network("cpu")
    agree(torch.compile(model, backend="tempra"), model, torch.randn(1, 3, 8, 8))


def test_dynamic_sizes_are_one_engine(device, builds):
    model = network(device)
    ours = compiled(model, dynamic=True)
    for shape in (2, 3, 9, 12), (5, 3, 17, 8), (4, 3, 8, 8):
        agree(ours, model, torch.randn(shape, device=device))
    assert builds.call_count == 1


def test_a_transformer_layer_in_inference_mode_and_in_fp16(device):
    model = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().to(device)
    x = torch.randn(2, 7, 32, device=device)
    with torch.inference_mode():
        error = (compiled(model, precision="fp16")(x) - model(x)).abs().max()
    assert 1e-5 < error < 2e-2


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_paths_of_attention_layers_with_masks(norm_first):
    settings = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
    layer, x = nn.TransformerEncoderLayer(16, 2, 8, **settings).eval(), torch.randn(3, 5, 16)
    padding, causal = torch.arange(5) > torch.tensor([[4], [2], [1]]), torch.ones(5, 5).triu(1) > 0

    def function(x):
        y = layer(x, causal if norm_first else None, padding)
        return layer.self_attn(y, y, y, attn_mask=causal, average_attn_weights=norm_first)

    agree(compiled(function), function, x)


def test_any_strides_are_taken_and_given(device):
    def function(x, y):
        return x + 1, (x * y).transpose(0, 1)

    x = torch.randn(4, 6, 5, device=device)[1:, ::2].permute(2, 0, 1)
    y = torch.randn(3, device=device, requires_grad=True).expand(5, 3, 3)
    assert_close(compiled(function)(x, y), function(x, y), check_stride=True)


def test_weights_that_change_are_refitted(device, builds):
    model, x = network(device), torch.randn(2, 3, 8, 8, device=device)
    ours, other = compiled(model), network(device)
    first, norm, last = model[0], model[1], model[-1]
    alias, average, usual = last.bias.data, torch.randn_like(last.weight), last.weight.data
    changes = [
        lambda: None,
        lambda: first.weight.mul_(2),
        lambda: first.weight.data.add_(0.1),  # which leaves the version counter alone
        lambda: alias.add_(1),
        lambda: norm.running_var.fill_(4),
        lambda: setattr(last.weight, "data", average),
        lambda: setattr(last.weight, "data", usual),
        lambda: setattr(first, "bias", nn.Parameter(torch.randn_like(first.bias))),
        lambda: model.load_state_dict(other.state_dict()),
    ]
    for change in changes:
        change()
        for _ in range(2):
            agree(ours, model, x)
    assert builds.call_count == 1


def test_weights_are_not_read_again_while_they_stay_the_same(tmp_path, monkeypatch):
    model, x = network("cpu"), torch.randn(2, 3, 8, 8)
    safetensors.torch.save_file(network("cpu").state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    model[0].bias = nn.Parameter(torch.randn(8))
    model[0].bias.detach().numpy()  # An array that is gone can write nothing.
    ours, expected = compiled(model), model(x)
    ours(x)
    with mock.patch("tempra.compat.torch.weights.bytes_of", side_effect=AssertionError):
        assert_close(ours(x), expected)
    model[0].weight.data.neg_()
    agree(ours, model, x)


def test_weights_that_numpy_can_write_are_compared_at_each_call(caplog):
    model, x, array = nn.Linear(4, 3), torch.randn(2, 4), np.ones((3, 4), "f4")
    model.weight = nn.Parameter(torch.from_numpy(array))
    ours, bias = compiled(model), model.bias.detach().numpy()
    for changed in (array, bias, array, bias):
        agree(ours, model, x)
        changed += 1
    agree(ours, model, x)
    assert caplog.text.count("2 weight(s) may share memory") == 1


def test_two_graphs_see_a_change_to_the_weight_that_they_share(device):
    model, x = nn.Linear(4, 3).to(device), torch.randn(2, 4, device=device)
    functions = [lambda x: model(x).relu(), lambda x: model(x).sin()]
    pairs = [(compiled(function), function) for function in functions]
    for _ in range(3):
        for ours, eager in pairs:
            agree(ours, eager, x)
        model.weight.data.add_(1)


def test_modules_of_one_class_share_a_build_and_keep_their_own_weights(device, builds):
    call, x = compiled(lambda model, x: model(x)), torch.randn(2, 4, device=device)
    models = [nn.Linear(4, 3).to(device) for _ in range(3)]
    for model in models:
        assert_close(call(model, x), model(x))
    expected = [model(x) for model in models]
    with mock.patch.object(tempra.Engine, "refit", side_effect=AssertionError):
        assert_close([call(model, x) for model in models], expected)
    assert builds.call_count == 1


def test_a_module_that_is_gone_leaves_nothing_for_the_next(device, builds):
    call, x = compiled(lambda model, x: model(x)), torch.randn(2, 4, device=device)
    for _ in range(4):
        model = nn.Linear(4, 3).to(device)  # Its weights may lie where the last one's did.
        assert_close(call(model, x), model(x))
        del model
    assert builds.call_count == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.order = nn.Parameter(torch.tensor(2.0)), nn.Buffer(torch.tensor([2, 0, 1]))

    def forward(self, x):
        return x[self.order] * self.scale


def test_a_weight_that_was_compiled_in_becomes_an_input_when_it_changes(device, builds):
    model, x = Scaled().to(device), torch.randn(3, device=device)
    ours = compiled(model)
    for _ in range(4):
        agree(ours, model, x)
        model.scale.data += 1
        model.order.copy_(model.order.roll(1))
    assert builds.call_count == 2


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = nn.Buffer(torch.zeros(4, 3))

    def forward(self, x, position):
        self.cache.index_copy_(0, position, x.relu_())
        return self.cache.sum(0), self.cache[1:]


def test_changes_in_place_reach_inputs_and_buffers(device):
    model = Cached().to(device)
    eager, ours = copy.deepcopy(model), compiled(model)
    for step in range(3):
        x, position = torch.randn(1, 3, device=device), torch.tensor([step], device=device)
        y = x.clone()
        assert_close((ours(x, position), x, model.cache), (eager(y, position), y, eager.cache))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_norm_in_training_mode_is_refused(kind):
    with pytest.raises(tempra.Error, match=r"model\.eval"):
        compiled(kind(3, track_running_stats=True))(torch.randn(5, 3, 2))


def test_a_change_in_place_to_inputs_that_overlap_is_refused():
    x = torch.zeros(4)
    with pytest.raises(tempra.Error, match="shares memory"):
        compiled(lambda a, b: a.add_(1) + b)(x[:3], x[1:])


def test_views_share_memory_as_they_do_in_pytorch(device):
    def function(x):
        y = x * 2
        return x[1:].t(), y, y[:, 1], x.shape[0] + 1

    ours = compiled(function, dynamic=True)
    for rows in (4, 6):
        agree(ours, function, x := torch.randn(rows + 1, 3, device=device)[1:])
        of_x, y, of_y, _ = ours(x)
        assert (of_x.data_ptr(), of_y.data_ptr()) == (x[1:].data_ptr(), y[:, 1].data_ptr())
    agree(compiled(lambda x: x.t()), torch.t, x)


def test_python_numbers_that_vary(device, builds):
    def function(x, count, temperature):
        return x[:count] / temperature + count

    ours, x = compiled(function, dynamic=True), torch.randn(9, 3, device=device)
    for count, temperature in (2, 0.5), (3, 0.7), (5, 0.9), (4, 1.1):
        agree(ours, function, x, count, temperature)
    assert builds.call_count == 2
    for count in (-3, -4, 1):
        agree(ours, function, x, count, 0.5)


def test_a_size_from_data(device):
    def function(x):
        return x[x > 0] * 2

    ours = compiled(function)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for _ in range(2):
            agree(ours, function, torch.randn(20, device=device))


def test_graph_breaks_and_grad_modes(device):
    model = nn.Linear(4, 4).to(device)

    @torch.no_grad()
    def function(x):
        y = model(x)
        return model(y) if y.sum() > -100 else y

    with torch.enable_grad():
        agree(compiled(function, fullgraph=False), function, torch.randn(2, 4, device=device))
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("is_inside", [False, True], ids=["around", "inside"])
def test_autocast(device, is_inside):
    model, x = nn.Linear(8, 4).to(device), torch.randn(2, 8, device=device)

    def function(x):
        with torch.autocast(device, torch.bfloat16):
            return model(x).relu()

    with torch.autocast(device, torch.bfloat16, enabled=not is_inside):
        ours = compiled(function if is_inside else lambda x: model(x).relu())(x)
    assert_close(ours, function(x), rtol=2e-2, atol=2e-2)


def test_a_model_in_bfloat16_is_refitted(device):
    model = nn.Linear(8, 4).to(device, torch.bfloat16)
    ours, x = compiled(model), torch.randn(2, 8, device=device, dtype=torch.bfloat16)
    for _ in range(2):
        assert_close(ours(x), model(x), rtol=2e-2, atol=2e-2)
        model.weight.data.neg_()


def test_a_call_that_needs_gradients_is_an_error():
    with torch.enable_grad(), pytest.raises(tempra.Error, match="needs gradients"):
        compiled(nn.Linear(4, 3))(torch.randn(2, 4))


def test_what_cannot_be_exported_is_an_error_that_names_it():
    with pytest.raises(tempra.Error, match="digamma"):
        compiled(lambda x: x.digamma())(torch.rand(3))
    with pytest.raises(tempra.Error, match="as_strided"):
        compiled(lambda x: x.as_strided((2,), (1,)) + 1)(torch.rand(3, 2).t())


def test_a_misspelt_option_is_an_error():
    with pytest.raises(Exception, match="did you mean 'precision'"):
        compiled(torch.nn.ReLU(), presicion="fp16")(torch.rand(3))


@pytest.mark.gpu
def test_a_run_is_queued_on_the_current_stream():
    model, x = network("cuda"), torch.randn(2, 3, 8, 8, device="cuda")
    ours, expected, stream = compiled(model), model(x + 1), torch.cuda.Stream()
    for _ in range(3):
        ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            ours(x + 2)
        torch.cuda._sleep(10**9)
        result = ours(x + 1)
        assert not stream.query()
    stream.synchronize()
    assert_close(result, expected, rtol=1e-2, atol=1e-3)
