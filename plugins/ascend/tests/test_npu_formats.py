"""NPU tensors in FRACTAL_NZ and other internal formats, whose memory the stand-in scrambles."""

import textwrap
from pathlib import Path

import pytest
import torch

from kernport.testing.host_device import run_with_stand_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python devices"),
]

STAND_IN = Path(__file__).parent / "stand_in"
PRELUDE = """
import json, torch, kernport, torch_npu
from torch.testing import assert_close
from kernport import ops
from kernport.testing.host_device import launches

def npu(tensor, acl_format=None):
    moved = tensor.detach().to("npu")
    moved = torch_npu.npu_format_cast(moved, acl_format) if acl_format else moved
    return moved.requires_grad_(tensor.requires_grad)

def launched(call):
    launches.clear()
    call()
    return bool(launches)
"""


def on_npu(source):
    return run_with_stand_in(STAND_IN, PRELUDE + textwrap.dedent(source))


def test_op_gives_pytorchs_result_in_either_order_and_strided_tensors_keep_their_kernel():
    result = on_npu("""
        def multiply(rows, acl_format):
            x, weight = torch.randn(rows, 32), torch.randn(32, 16)
            assert_close(ops.mm(npu(x), npu(weight, acl_format)).cpu(), x @ weight)

        def train(acl_format, upstream_format=None):
            x, weight = torch.randn(5, 32).requires_grad_(), torch.randn(32).requires_grad_()
            leaves = npu(x), npu(weight, acl_format)
            y, upstream = ops.rms_norm(leaves[0], (32,), leaves[1]), torch.randn(5, 32)
            actual = torch.autograd.grad(y, leaves, npu(upstream, upstream_format))
            expected = torch.autograd.grad(torch.rms_norm(x, (32,), weight), (x, weight), upstream)
            assert_close([gradient.cpu() for gradient in actual], expected)

        def normalize(acl_format):
            x, mean, variance = torch.randn(4, 3, 8), torch.randn(3), torch.rand(3)
            running = npu(mean, acl_format), npu(variance, acl_format)
            ops.batch_norm(npu(x), *running, training=True)
            torch.nn.functional.batch_norm(x, mean, variance, training=True)
            assert_close([tensor.cpu() for tensor in running], [mean, variance])

        seen = {
            "strided first": [launched(lambda: multiply(16, f)) for f in (None, None, 29, 4, 51, None)],
            "formatted first": [launched(lambda: multiply(17, f)) for f in (29, 29, None, None, 29)],
            "training": [launched(lambda: train(*f)) for f in ([None], [29], [None, 29], [None])],
            "running statistics": [launched(lambda: normalize(f)) for f in (None, 3, None)],
        }
        x = npu(torch.randn(4, 32), 29)
        seen["explained"] = kernport.explain("softmax", x, -1).forward.reason
        try:
            with kernport.strict():
                ops.softmax(x, -1)
        except kernport.NoKernelError as error:
            seen["strict"] = seen["explained"] in str(error)
        print(json.dumps(seen))
    """)
    assert result == {
        "strided first": [True, True, False, False, False, True],
        "formatted first": [False, False, True, True, False],
        "training": [True, False, True, True],
        "running statistics": [True, False, True],
        "explained": "a tensor is stored as FRACTAL_NZ, which strides do not describe",
        "strict": True,
    }


def test_attention_keeps_its_gradient_whichever_format_comes_first():
    result = on_npu("""
        def attend(length, acl_format):
            q = torch.randn(1, 1, length, 16).requires_grad_()
            leaf, others = npu(q, acl_format), [torch.randn_like(q) for _ in range(3)]
            actual = ops.scaled_dot_product_attention(leaf, *map(npu, others[:2]))
            expected = torch.nn.functional.scaled_dot_product_attention(q, *others[:2])
            actual.backward(npu(others[2])), expected.backward(others[2])
            assert_close((actual.detach().cpu(), leaf.grad.cpu()), (expected, q.grad))

        calls = (16, None), (16, 29), (16, None), (17, 29), (17, None)
        print(json.dumps([launched(lambda: attend(*call)) for call in calls]))
    """)
    assert result == [True, False, True, False, True]


def test_decorated_kernel_reads_and_writes_such_tensors_and_leaves_them_their_format():
    result = on_npu("""
        from users_kernel import ramp

        x, seen = torch.randn(4, 16), []
        expected = x + torch.arange(64).view(4, 16)
        for formats in (None, None), (29, None), (None, 29), (4, 29):
            source, target = npu(x, formats[0]), npu(torch.zeros(4, 16), formats[1])
            ramp[(4,)](source, target, BLOCK=16)
            assert_close((source.cpu(), target.cpu()), (x, expected))
            seen.append([torch_npu.get_npu_format(target), source._version - npu(x, formats[0])._version])
        both = npu(x.requires_grad_(), 29)
        ramp[(4,)](both, both, BLOCK=16)
        assert_close(both.detach().cpu(), expected)
        try:
            ramp[(4,)](both, both.detach(), BLOCK=16)
        except kernport.KernportError as error:
            seen.append("two views of one tensor" in str(error))
        print(json.dumps(seen))
    """)
    assert result == [[2, 0], [2, 0], [29, 0], [29, 0], True]
