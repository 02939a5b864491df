"""Small networks of the usual kinds, and a comparison of two models over a few steps of use."""

import copy

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        identity = x
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    input = 3, 8, 12, 12

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.LocalResponseNorm(3), nn.MaxPool2d(3, 2, 1))
        self.blocks, self.fc = nn.ModuleList([Block(8, 8, 1), Block(8, 8, 2)]), nn.Linear(72, 5)

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        x = self.features(x)
        return self.fc(x.view(x.size(0), -1))


class MobileNet(nn.Module):
    input = 3, 8, 6, 6

    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6(inplace=True))
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding="same", groups=8), nn.BatchNorm2d(8), nn.SiLU())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.project = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8, momentum=0.3), nn.Dropout(0.2))

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        return x + self.project(y * self.excite(y))


class UNet(nn.Module):
    input = 2, 1, 4, 4, 6

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.LeakyReLU(0.1))
        self.up = nn.Sequential(nn.ConvTranspose3d(4, 4, 2, 2, groups=2), nn.BatchNorm3d(4))
        self.last = nn.Conv3d(8, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.last(torch.cat([self.up(F.avg_pool3d(skip, 2)), skip], 1))


class Tagger(nn.Module):
    input = 3, 5, 4

    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(4, 4, batch_first=True, bidirectional=True), nn.Linear(8, 3)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return self.fc(y), h.view(-1), c


NETWORKS = ResNet, MobileNet, UNet, Tagger


def made(kind, device="cpu", dtype=torch.float64):
    """A model with no parameter at a value that would hide its use, an equal model, and an input."""
    torch.manual_seed(0)
    model = kind()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in filter(
                torch.is_tensor, (module.weight, module.bias, module.running_mean, module.running_var)
            ):
                nn.init.uniform_(tensor, 0.5, 1.5)
    model = model.to(device, dtype)
    return model, copy.deepcopy(model), torch.randn(model.input, device=device, dtype=dtype)


def results(model, x):
    torch.manual_seed(1)
    found = model(x)
    return list(found) if isinstance(found, tuple) else [found]


def infers_alike(ours, theirs, x, **tolerances):
    """Twice, since a later call may play a tape."""
    for sign in (1, -1):
        with torch.no_grad():
            found, expected = (results(model.eval(), sign * x) for model in (ours, theirs))
        torch.testing.assert_close(found, expected, **tolerances)
        assert [each.is_contiguous() for each in found] == [each.is_contiguous() for each in expected]


def trains_alike(ours, theirs, x, training=True, **tolerances):
    """One step of each: the results, every gradient, and then the parameters and running statistics."""

    def step(model):
        leaf = x.clone().requires_grad_()
        found = results(model.train(training), leaf * 1)
        model.zero_grad()
        sum(each.sin().sum() for each in found).backward()
        gradients = [leaf.grad, *(each.grad for each in model.parameters())]
        torch.optim.SGD(model.parameters(), 0.01).step()
        return found, gradients, list(model.state_dict().values())

    torch.testing.assert_close(step(ours), step(theirs), **tolerances)
