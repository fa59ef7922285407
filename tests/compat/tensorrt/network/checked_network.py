"""A network whose outputs each come with the array that they should equal."""

import numpy as np

from compat.tensorrt.client import Client, infer, noise
from tempra.compat import tensorrt as trt

X = noise(2, 4, 5, 6)


class Network(Client):
    """Each `expect` adds an output, so that one build serves many layers."""

    def __init__(self):
        super().__init__()
        self.x, self.expected = self.network.add_input("x", trt.float32, (-1, 4, 5, 6)), {}
        self.profile(x=[(1, 4, 5, 6), X.shape, X.shape])

    def add(self, kind, *arguments, **settings):
        layer = getattr(self.network, f"add_{kind}")(*arguments)
        for name, value in settings.items():
            setattr(layer, name, value)
        return layer

    def expect(self, name, layer, expected, index=0):
        self.mark(name, layer, index)
        self.expected[name], tensor = np.asarray(expected), layer.get_output(index)
        sizes = zip(tensor.shape, self.expected[name].shape, strict=True)
        assert all(said in (-1, size) for said, size in sizes), (name, self.log.errors)

    def check(self, **feeds):
        results = infer(self.engine(), x=X, **feeds)
        assert (list(results), self.log.errors) == (list(self.expected), [])
        for name, expected in self.expected.items():
            assert results[name].shape == expected.shape, name
            np.testing.assert_allclose(results[name], expected, 1e-4, 1e-5, err_msg=name)
        return results

    def out(self, kind, *arguments, **settings):
        return self.add(kind, *arguments, **settings).get_output(0)
