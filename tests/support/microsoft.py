"""Small models that use ONNX Runtime's own operators."""

import onnx

from support.cases import Case


class Fused(Case):
    """`ms.` stands for the domain."""

    def __init__(self, text, /, **keywords):
        super().__init__(text.replace("ms.", "com.microsoft."), **keywords)

    def model(self, symbolic=True):
        model = super().model(symbolic)
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return model
