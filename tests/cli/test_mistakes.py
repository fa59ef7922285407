"""A user's mistake gets one short message, and status 2."""

import numpy as np
import pytest
from cli_models import NETWORK

from support.commands import in_process, tempra_command, write_model

MISTAKES = {
    "run absent.onnx": "absent.onnx",
    "run notes.txt": "notes.txt",
    "run cut.engine": "cut.engine",
    "inspect cut.engine": "cut.engine",
    "inspec net.onnx": "Did you mean 'inspect'",
    "run net.onnx --shape x:1x3": "--shapes",
    "build net.onnx -o absent/a.engine": "no folder absent",
    "build net.onnx -o net.onnx": "would destroy",
    "build net.onnx -o a --timing-cache a": "two different results",
    "build net.onnx -o a --rtol 1": "needs --verify",
    "build net.onnx -o a --seed 1": "--seed is not saved",
    "build net.onnx -o a --range batch=1:2:4 --shapes batch=3": "--shapes is not saved",
    "build net.engine -o a --inputs x.npz": "--inputs is not saved",
    "build net.engine -o a --all-outputs": "outputs are fixed",
    "run net.engine --inputs x.npz --save-outputs x.npz": "would destroy",
    "run net.engine --save-outputs y.csv": ".npz or .json",
    "run net.engine --keep-ranges": "needs --weights",
    "run net.onnx --input-shape x:2x3": "x:[batch,3,any,any]",
    "run net.onnx --state x": "INPUT=OUTPUT",
    "run net.onnx --state x=a --state x=b": "twice",
    "run net.onnx --device tpu": "tpu",
    "run net.onnx --precision fp7": "fp7",
    "run net.onnx --override fp32": "PATTERN=TYPE",
    "run net.onnx --skip-rewrite fuse_atention": "did you mean 'fuse_attention'",
    "run net.onnx --device cpu --target z80": "z80",
    "run net.engine --threads 0": "--threads",
    "run net.engine --weight-budget lots": "not a size",
    "run net.onnx --range batch=1:8": "NAME=MIN:OPT:MAX",
    "run net.onnx --range batch=1,batch=2": "twice",
    "run net.onnx --range bacth=1:2:4": "did you mean 'batch'",
    "run net.onnx --range batch=1:9:4": "out of order",
    "run net.onnx --range batch=1x3": "takes no shape",
    "run net.onnx --shapes x,1x3": "NAME:SHAPE",
    "run net.onnx --shapes x:1x4": "the model takes ['batch', 3]",
    "run net.onnx --shapes batch=1:2:3": "use --range",
    "run net.onnx --shapes batch=-2": "-2",
    "run net.onnx --shapes batch=99999999999999": "elements",
    "run net.engine --shapes batch=2 --inputs x.npz": "also given as 2",
    "run net.engine --shapes batch=9": "1 to 8",
    "run net.engine --shapes batch=2 --use-profile 1": "16 to 32",
    "run net.engine --use-profile 2": "no profile 2",
    "run net.engine --precision fp32": "--precision would have no effect",
    "run net.engine --outputs hiden": "did you mean 'hidden'",
    "run net.engine --exclude *": "every output",
    "run net.engine --inputs absent.npz": "no file absent.npz",
    "run net.engine --inputs xx=x.npz": "did you mean 'x'",
    "run net.engine --inputs notes.txt": "NAME=FILE",
    "run net.engine --inputs x=notes.txt": "not one tensor's file",
    "run net.engine --inputs x=cut.engine": "100 bytes",
    "run net.engine --inputs pickled.npz": "not a .npz file",
    "run net.engine --inputs notes.json": "not a .json file",
    "run net.engine --inputs notes.pb": "not a .pb file",
    "run net.engine --inputs misnamed.npz": "'x'",
    "run net.engine --inputs x.npz --inputs x.npz": "twice",
    "run net.engine --inputs x.npz --iteration 1": "no set 1",
    "run net.engine --iteration 1": "needs --inputs",
    "run net.engine --inputs x=notes.png": "not one tensor's file",
    "run net.engine --inputs unclosed.npy": "not a .npy file",
    "compare net.engine --against other.onnx": "the reference has an input 'z'",
    "compare net.engine --against onnxruntim": "did you mean 'onnxruntime'",
    "compare net.engine --rtol magnitud=1": "did you mean 'magnitude'",
    "compare net.engine --atol -1": "cannot read",
    "bench net.engine --against x.npz": "cannot be timed",
    "bench net.engine --profile --weight-budget 0": "weight budget",
    "inspect net.engine --threads 2": "--threads",
    "inspect net.engine --html a.html --times notes.json": "holds no times",
    "debug net.engine --against x.npz": "inner tensors",
    "debug net.engine --dump a --seed 1": "--seed would have no effect",
    "debug net.engine --dump a --cut b": "--cut would have no effect",
}


@pytest.fixture(autouse=True)
def bad_files(folder):
    (folder / "cut.engine").write_bytes((folder / "net.engine").read_bytes()[:100])
    for suffix in ("txt", "json", "pb", "png"):
        (folder / f"notes.{suffix}").write_text("neither a model nor an engine")
    (folder / "unclosed.npy").write_bytes(b"\x93NUMPY\x01\x00\x04\x00{(1\n")
    write_model("other.onnx", NETWORK.replace("] x)", "] x, float[1] z)"))
    np.savez("misnamed.npz", z=np.zeros((2, 3), np.float32))
    np.savez("pickled.npz", x=np.array([{}], object))


def check(done, clue):
    assert done.returncode == 2, done.stderr
    assert clue in done.stderr
    assert "Traceback" not in done.stderr
    assert len(done.stderr.splitlines()) <= 5
    assert done.stdout == ""


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake(arguments):
    check(in_process(*arguments.split()), MISTAKES[arguments])


def test_a_mistake_in_a_real_process():
    check(tempra_command("run", "net.engine", "--inputs=misnamed.npz"), "no input 'z'")
