"""Models whose state is not updated in place."""

from support.cases import Case, f32

RECURRENT = Case(
    "a = MatMul(h, w); s = Add(a, x); y1 = Tanh(s); y = Neg(y1)",
    x=f32["N", 4],
    h=f32["N", 4],
    w=f32[4, 4].weight,
)
MERGED_DECODER = """<ir_version: 10, opset_import: ["": 21]>
    g (float[2,1,4] x, float[2,F,4] audio, bool[1] later, float[2,T,4] "past.decoder.key",
       float[2,E,4] "past.encoder.key") => (y, "present.decoder.key", "present.encoder.key")
    <int64[1] one = {1}, int64[1] zero = {0}> {
        "present.encoder.key", keys = If(later) <
            then_branch = a () => (none, old) {
                none = Slice(audio, zero, zero, one)  old = Identity("past.encoder.key") },
            else_branch = b () => (kept, new) { kept = Relu(audio)  new = Relu(audio) }>
        mixed = ReduceSum(keys, one)  h = Add(x, mixed)
        "present.decoder.key" = Concat<axis=1>("past.decoder.key", h)
        y = ReduceSum("present.decoder.key", one) }"""
