from headrace.cli.help import serve_help
from headrace.config.model_args import ModelArgs
from headrace.config.server_args import ServerArgs


def test_help_lists_every_real_flag_in_groups_and_no_other():
    lines = serve_help().splitlines()
    listed = [line.split()[0].strip("-,").replace("-", "_") for line in lines if line.startswith("  --")]
    fields = [name for name in (*ServerArgs.__struct_fields__, *ModelArgs.__struct_fields__) if name != "server"]
    assert sorted(listed) == sorted(["config", *fields])
    assert {"Model:", "Server:"} <= set(lines)
    assert max(map(len, lines)) <= 100
