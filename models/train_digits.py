"""Train the demo's digit classifier, and write it with its data into onnxq/demo.

usage: python models/train_digits.py    (needs torch and scikit-learn)
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

DEMO = Path(__file__).resolve().parent.parent / "onnxq" / "demo"
EVALUATION = 500
CALIBRATION = 256


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(1, 16)
        self.down = convolution(16, 32, stride=2)
        self.first = convolution(32, 32)
        self.second = convolution(32, 32)
        self.hidden = nn.Linear(32, 32)
        self.classes = nn.Linear(32, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.down(self.stem(image).relu()).relu()
        x = (self.second(self.first(x).relu()) + x).relu()
        return self.classes(self.hidden(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)).relu())


def split_digits() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then evaluation images and labels."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = torch.tensor(digits.images[order, None] / 16).float()
    labels = torch.tensor(digits.target[order])
    return images[EVALUATION:], labels[EVALUATION:], images[:EVALUATION], labels[:EVALUATION]


def train(images: Tensor, labels: Tensor, epochs: int = 20) -> Digits:
    torch.manual_seed(0)
    network = Digits()
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return network.eval()


def main() -> None:
    images, labels, evaluation, answers = split_digits()
    network = train(images, labels)
    torch.onnx.export(
        network,
        (images[:1],),
        DEMO / "digits.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=False,  # keeps BatchNormalization in the file
        dynamo=False,
    )
    np.savez_compressed(DEMO / "calibration.npz", image=images[:CALIBRATION].numpy())
    np.savez_compressed(DEMO / "evaluation.npz", image=evaluation.numpy())
    np.savetxt(DEMO / "labels.txt", answers.numpy(), "%d")
    print(f"top-1: {(network(evaluation).argmax(1) == answers).float().mean():.2%}")


if __name__ == "__main__":
    main()
