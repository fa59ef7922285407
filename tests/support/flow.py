"""Cases with subgraphs."""

from support.cases import Case


class Flow(Case):
    """A case whose lines hold subgraphs: its text stays whole, and its outputs are named."""

    def __init__(self, text, outputs="y", **options):
        super().__init__(f"{outputs} = Unused()", **options)
        self.text = text

    def model(self, symbolic=True):
        self.lines = [f"{self.lines[0].split(' = ')[0]} = Unused() {self.text}"]
        model = super().model(symbolic)
        del model.graph.node[0]
        return model
