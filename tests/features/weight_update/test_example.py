import re
import runpy
from pathlib import Path

from tests.support.checkpoints import write_tiny_llama


def test_the_server_follows_the_trainer(tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples/rl_alliteration.py"))["main"]
    main.__globals__["LEARNING_RATE"] = 0.02  # a missed update would then show as a wide gap
    main(str(write_tiny_llama(tmp_path, torch_dtype="float16")), "3")
    gaps = re.findall(r"logprob gap (\S+)", capsys.readouterr().out)
    assert len(gaps) == 3 and max(map(float, gaps)) < 0.005
