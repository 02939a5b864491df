"""ResNet-50 and ResNeXt-50 (32x4d), written as people write them."""

from torch import nn

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))
WIDTHS = {"resnet50": (1, 1), "resnext50": (2, 32)}  # how many times wider the 3x3 layers are, and their groups


def normalized(inputs, outputs, window=1, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, outputs, stride, groups):
        super().__init__()
        self.reduce, self.mix = normalized(inputs, width), normalized(width, width, 3, stride, groups)
        self.expand, self.relu = normalized(width, outputs), nn.ReLU(inplace=True)
        self.shortcut = nn.Identity() if inputs == outputs else normalized(inputs, outputs, 1, stride)
        nn.init.constant_(self.expand[1].weight, 0.25)  # which keeps the values moderate without trained statistics

    def forward(self, x):
        y = self.expand(self.relu(self.mix(self.relu(self.reduce(x)))))
        y += self.shortcut(x)
        return self.relu(y)


def network(name):
    (factor, groups), inputs = WIDTHS[name], 64
    layers = [nn.Sequential(normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))]
    for stage, (width, blocks) in enumerate(STAGES):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, factor * width, 4 * width, 2 if stage and not block else 1, groups))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)))
