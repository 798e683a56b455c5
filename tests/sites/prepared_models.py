"""One small network, prepared in each of PyTorch's ways."""

import copy
import functools
import warnings

import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from torch import nn
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.bn = nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)
        self.project = nn.Conv2d(4, 4, 1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.skip = FloatFunctional()

    def forward(self, x):
        x = self.relu(self.bn(self.conv(x)))
        return self.skip.add(self.norm(self.project(x)), x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.block = Block()
        self.pool = nn.MaxPool2d(2)
        self.gate = nn.Sigmoid()
        self.join = FloatFunctional()
        self.drop = nn.Dropout(0.3)
        self.fc = nn.Linear(8 * 4 * 4, 5)

    def forward(self, x):
        x = self.pool(self.block(self.quant(x)))
        x = self.join.cat([x, self.gate(x)], 1)
        return self.dequant(self.fc(self.drop(torch.flatten(x, 1))))


FUSED = [["block.conv", "block.bn", "block.relu"], ["block.project", "block.norm"]]


def batches(count=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(4, 3, 8, 8, generator=generator) for _ in range(count)]


def with_trained_norms(model):
    """Fresh batch norms do nothing, and so would hide a wrong fold."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            module.weight.data.uniform_(0.5, 2)
            module.bias.data.normal_(0, 0.3)
    return model.eval()


def float_net():
    torch.manual_seed(0)
    return with_trained_norms(Net())


def minmax_qconfig(**activation):
    weight = tq.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric)
    return tq.QConfig(tq.MinMaxObserver.with_args(**activation), weight)


def calibrated(model, data=None):
    with torch.no_grad():
        for batch in batches() if data is None else data:
            model(batch)
    return model


def eager_qat(qconfig=None):
    model = tq.fuse_modules_qat(float_net().train(), FUSED)
    model.qconfig = qconfig or tq.get_default_qat_qconfig("fbgemm")
    return tq.prepare_qat(model)


def eager_ptq():
    model = tq.fuse_modules(float_net(), FUSED)
    model.qconfig = minmax_qconfig(reduce_range=True)
    return tq.prepare(model)


def fx_qat():
    return quantize_fx.prepare_qat_fx(float_net().train(), tq.get_default_qat_qconfig_mapping("qnnpack"), batches(1))


def fx_ptq(model=None, example=None):
    mapping = tq.get_default_qconfig_mapping("qnnpack")
    fixed = {kind: each for kind, each in mapping.object_type_qconfigs.items() if "Fixed" in repr(each.activation)}
    mapping = tq.QConfigMapping().set_global(minmax_qconfig())
    mapping.object_type_qconfigs.update(fixed)
    mapping.set_object_type(nn.ConvTranspose2d, tq.QConfig(tq.MinMaxObserver, tq.default_weight_observer))
    return quantize_fx.prepare_fx(copy.deepcopy(model or float_net()), mapping, (example,))


def pt2e(qat):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

    exported = torch.export.export(float_net().train(qat), tuple(batches(1))).module()
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, is_qat=qat))
    return (quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e)(exported, quantizer)


MAKERS = {
    "eager_qat": eager_qat,
    "eager_qat_unfused_observers": lambda: eager_qat(tq.get_default_qat_qconfig("qnnpack", version=0)),
    "eager_ptq": eager_ptq,
    "fx_qat": fx_qat,
    "fx_ptq": fx_ptq,
    "pt2e_qat": lambda: pt2e(True),
    "pt2e_ptq": lambda: pt2e(False),
}


@functools.cache
def _made(flow):
    with warnings.catch_warnings(action="ignore"):
        return calibrated(MAKERS[flow]())


def prepared(flow):
    """A calibrated model of one's own, still in the mode that preparing left it in."""
    return copy.deepcopy(_made(flow))


def frozen(model):
    """A copy whose forward pass is the oracle: in eval mode, with its observers still."""
    model = copy.deepcopy(model)
    if hasattr(model, "_in_spec"):
        from torchao.quantization.pt2e import move_exported_model_to_eval

        move_exported_model_to_eval(model)
    else:
        model.eval()
    for module in model.modules():
        if hasattr(module, "disable_observer"):
            module.disable_observer()
    return model.requires_grad_(False)


def quantizers_off(model):
    model = frozen(model)
    for module in model.modules():
        if hasattr(module, "disable_fake_quant"):
            module.disable_fake_quant()
            module.register_forward_hook(lambda _, args, result: result.clone())  # a new tensor, as when it is on
    return model


def l1(x, y):
    return F.l1_loss(x.double(), y.double()).item()
