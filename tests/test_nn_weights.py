"""Each use of a block's `weight` and `bias` acts as on its merged Conv, or raises an error that points to `merge`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_close, run
from test_nn import quick_exports, trained  # noqa: F401
from torch import nn
from torch.nn import functional, init
from torch.nn.utils import parametrizations, parametrize, prune

from dbb_onnx.nn import DiverseBranchBlock, convert, export, merge

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(3, 4, 7, 7, dtype=torch.float64)


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    return trained(DiverseBranchBlock(4, 4, 3, padding=1, dtype=X.dtype), X)


@pytest.fixture
def block(original):
    return copy.deepcopy(original)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return 2 * tensor

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def execute(code, module):
    """The cases are statements, which a lambda cannot hold. `m` is the module, and `result` is what they give."""
    torch.manual_seed(1)
    scope = globals() | {"m": module, "np": np, "init": init, "copy": copy, "pickle": pickle}
    exec(code, scope | {"parametrizations": parametrizations, "parametrize": parametrize}, results := {})
    return results.get("result")


ACTS_AS_ON_A_CONV = [
    "init.orthogonal_(m.weight)",
    "init.kaiming_normal_(m.weight); init.zeros_(m.bias)",
    "init.xavier_uniform_(m.weight.data); init.constant_(m.bias.data, 2)",
    "init.dirac_(m.weight); init.trunc_normal_(m.bias)",
    "init.eye_(m.weight[:, :, 1, 1])",
    "m.bias.data[2:] = 5",
    "m.bias.data[2:].fill_(5)",
    "m.bias.data[2:] += 1",
    "m.bias.data += 1e-9",
    "m.bias.data[[0, 3]] = 1",
    "m.bias.data.view(2, -1).T[0].zero_()",
    "m.bias.data.apply_(abs)",
    "m.weight.detach().cpu().double().contiguous().flatten(1)[1].mul_(2)",
    "m.weight.data[m.weight.data < 0] = 0",
    "m.weight.data = m.weight.data.flip(0)",
    "m.weight.data[0] = m.weight.data[1]",
    "for row in m.weight.data: row.div_(row.norm())",
    "a, b = m.weight.data.chunk(2); a.zero_(); b.add_(1)",
    "torch.mul(m.weight.data, 3, out=m.weight.data)",
    "torch._foreach_mul_([m.weight.data, m.bias.data], 2)",
    "functional.relu(m.weight.data, inplace=True)",
    "with torch.no_grad(): m.weight *= 2; m.bias[1:].clamp_(min=0)",
    "with torch.inference_mode(): m.weight[0].zero_(); result = m.weight.sum()",
    "m.weight = nn.Parameter(m.weight * 2, requires_grad=False); result = m.weight.requires_grad",
    "old = m.weight.data.clone(); m.weight.data = old * 2; result = m(X); m.weight.data = old",
    "bias = m.bias; bias.data += 1; bias.data = bias.data * 2; m.weight.data = m.weight * 2; result = bias",
    "m.weight.requires_grad = True; m.bias.requires_grad_()",
    "m.requires_grad_(False); m.weight.requires_grad = False; m.weight.zero_(); result = m.bias.requires_grad",
    "result = m.weight.data.is_leaf, m.bias.detach().grad, hasattr(m, 'running_var')",
    "result = m.bias.detach()[1:]; m.bias.data.add_(1)",
    "result = m.weight.data.clone(); m.weight.data.zero_(); result += 1",
    "result = copy.deepcopy(m.weight), pickle.loads(pickle.dumps(m.bias.data[1:])); m.bias.data.zero_()",
    "result = m.weight.shape, m.weight.numel(), len(m.bias), isinstance(m.weight, nn.Parameter)",
    "result = m.bias.tolist(), m.bias[0].item(), float(f'{m.bias[0]:.3f}'), len(repr(m.bias)), m.weight.max(0)",
    "result = m.weight.detach().numpy() * 2, np.array(m.bias.data), m.bias.numpy(force=True).sum()",
    "result = m.bias.data.numpy().copy(); result[0] = 1; result *= 2; result = np.asarray(result)",
    "result = torch.tensor(m.weight), torch.as_tensor(m.bias), torch.cat([m.bias, m.bias]), torch.zeros_like(m.bias)",
    "result = torch.jit.trace(lambda x: 2 * x, X)(m.weight.data)",
    "result = torch.vmap(lambda x: functional.conv2d(x, m.weight, m.bias))(X)",
    "w = m.weight.detach().clone().requires_grad_(); (w.flatten() ** 2).sum().backward(); result = w.grad",
    "other = nn.Conv2d(4, 4, 3); other.weight.data, other.bias.data = m.weight, m.bias.data; result = other(X)",
    "other = nn.Conv2d(4, 4, 3).double(); other.load_state_dict({'weight': m.weight, 'bias': m.bias}); result = other(X)",
]


@pytest.mark.parametrize("code", ACTS_AS_ON_A_CONV)
def test_a_use_acts_as_on_a_conv(code, block):
    conv = merge(block)
    results = [execute(code, module) for module in (block, conv)]
    torch.testing.assert_close(*results, atol=1e-12, rtol=0)
    torch.testing.assert_close(block(X), conv(X), atol=1e-12, rtol=0)
    torch.testing.assert_close(block.weight.detach(), conv.weight, atol=1e-12, rtol=0)


REFUSED = [
    "m.weight.requires_grad = False",
    "m.bias.requires_grad_(False)",
    "m.weight.detach_()",
    "m.weight.detach().requires_grad_()",
    "nn.Parameter(m.weight.data)",
    "m.bias.data.view(torch.int64).zero_()",
    "m.get_parameter('weight').requires_grad_(requires_grad=False)",
    "m.weight.grad",
    "m.weight.grad = None",
    "m.weight.register_hook(print)",
    "m.weight.register_post_accumulate_grad_hook(print)",
    "m.weight.retain_grad()",
    "m.weight.no_decay = True",
    "torch.autograd.grad(m(X).sum(), m.weight)",
    "m(X).sum().backward(inputs=[m.bias])",
    "Doubled.apply(m.weight).sum().backward()",
    "torch.optim.SGD([m.weight], 0.1)",
    "torch.optim.Adam([{'params': m.bias}])",
    "nn.utils.clip_grad_norm_(m.weight, 1)",
    "prune.l1_unstructured(m, 'weight', 0.5)",
    "prune.global_unstructured([(m, 'weight')], prune.L1Unstructured, amount=0.5)",
    "nn.utils.weight_norm(m)",
    "nn.utils.spectral_norm(m)",
    "parametrizations.weight_norm(m)",
    "parametrizations.orthogonal(m)",
    "parametrize.register_parametrization(m, 'bias', nn.ReLU())",
    "torch.func.functional_call(m, {'bias': torch.zeros(4)}, X)",
    "m.register_parameter('bias', None)",
    "m.bias = None",
    "del m.weight",
    "m.bias = nn.Parameter(torch.ones(1))",
    "m.weight.data = m.weight.data[:1]",
    "m.weight.data = m.weight.data.half()",
    "m.weight.data.transpose_(0, 1)",
    "m.bias.data.fill_(float('inf'))",
    "m.weight = copy.deepcopy(m).weight",
    "nn.Conv2d(4, 4, 3).weight = m.weight",
    "m.bias.detach().numpy()[2:] = 0",
    "m.bias.detach().numpy()[2:].fill(0)",
    "array = m.bias.data.numpy(); array *= 2",
    "np.copyto(m.bias.data.numpy(), 0)",
    "m.bias.untyped_storage().fill_(0)",
    "torch.from_dlpack(m.bias.data).zero_()",
]


@pytest.mark.parametrize("code", REFUSED)
def test_a_use_is_refused_and_changes_nothing(code, block):
    before = copy.deepcopy(block.state_dict())
    with pytest.raises(RuntimeError, match=r"dbb_onnx\.nn\.merge"):
        execute(code, block)
    torch.testing.assert_close(block.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in block.parameters())


@pytest.mark.parametrize("is_pruned", [False, True])
def test_gradients_through_the_weight_are_those_through_the_block(is_pruned, block):
    if is_pruned:
        prune.l1_unstructured(block.branches[0][0], "weight", 0.5)
    # Away from the border, whose fill the block holds constant.
    results = functional.conv2d(X, block.weight.flatten().view(4, 4, 3, 3), block.bias), block(X)[..., 1:-1, 1:-1]
    gradients = [torch.autograd.grad(y.square().sum(), list(block.parameters())) for y in results]
    torch.testing.assert_close(*gradients)


def test_a_penalty_shrinks_the_weight_in_training(block):
    weight, optimizer = block.train().weight, torch.optim.SGD(block.parameters(), 0.01)
    penalty = weight.square().sum()
    block(X)  # moves the statistics before the backward pass
    before = weight.norm()
    penalty.backward()
    optimizer.step()
    assert weight.norm() < before


def test_a_write_that_no_branch_can_take_is_refused(block):
    block.branches[0][-1].weight.data[0] = 0
    block.weight.data[1:].zero_()
    assert block.weight[1:].abs().max() < 1e-12
    with pytest.raises(RuntimeError, match="merge"):
        block.weight.data.zero_()
    prune.l1_unstructured(block.branches[0][0], "weight", 0.5)
    with pytest.raises(RuntimeError, match="merge"):
        block.weight.data[1:].fill_(1)


def test_a_write_past_a_hook_is_refused(block):
    block.branches[0].register_forward_hook(lambda module, arguments, result: 2 * result)
    before = block(X)
    with pytest.raises(RuntimeError, match="merge"):
        init.ones_(block.weight)
    assert torch.equal(block(X), before)


@pytest.mark.parametrize(
    "code",
    [
        "old = m.weight.data; m.weight.data = old * 2; m.weight.data = old",
        "old = m.bias; m.bias = nn.Parameter(old + 1); m.bias = old",
        "view = m.bias.data[1:]; m.bias.data = m.bias.data * 2; view += 1",
    ],
)
def test_a_tensor_from_before_an_assignment_is_refused(code, block):
    with pytest.raises(RuntimeError, match=r"assigned since.*merge"):
        execute(code, block)


@pytest.mark.parametrize(
    "code",
    [
        "init.zeros_(m.weight)",
        "m.bias.data[2:] = 1",
        "m.running_var.mul_(2)",
        "m.running_mean = torch.ones(4)",
        "m.weight = nn.Parameter(torch.zeros(4))",
        "m.weight.requires_grad = False",
    ],
)
def test_the_stand_in_for_an_absorbed_norm_refuses_writes(code):
    norm = convert(nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)))[1]
    with pytest.raises(RuntimeError, match="merge"):
        execute(code, norm)
    assert (norm.weight.tolist(), norm.running_mean.tolist()) == ([1] * 4, [0] * 4)


def test_a_block_keeps_its_guards_when_copied(block):
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        with pytest.raises(RuntimeError, match="merge"):
            nn.utils.weight_norm(twin)


def test_a_block_on_the_meta_device_takes_an_initialiser():
    block = DiverseBranchBlock(4, 6, 3, device="meta")
    assert init.kaiming_normal_(block.weight).shape == (6, 4, 3, 3)


class Reader(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return functional.conv2d(self.block(x.to(self.block.weight.dtype)), self.block.weight, self.block.bias)


def test_a_forward_that_reads_the_weight_compiles(block):
    compiled = torch.compile(Reader(block), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), Reader(merge(block))(X))
    with pytest.raises(RuntimeError, match="merge"):
        torch.fx.symbolic_trace(lambda x: x + block.weight.sum())


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_forward_that_reads_the_weight_exports(dynamo, block, tmp_path):
    model, x = Reader(block).float(), X.float()
    export(model, x, tmp_path / "model.onnx", dynamo=dynamo)
    assert_close([model(x).detach().numpy()], run(tmp_path / "model.onnx", {"x": x.numpy()}))
