import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hermes_tasks.protocol.argv import join_argv, split_argv

PIECES = [*(bytes([it]) for it in b"a '\"\\$`\n\r\t*~#;{,}=!x0\x01\x7f\x80\xff"), "é".encode(), b"$'"]
ARGUMENTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join), min_size=1, max_size=8)


@settings(max_examples=60)
@given(ARGUMENTS)
def test_bash_and_the_guest_read_a_line_alike(argv):
    line = join_argv(argv)
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert split_argv(line) == printed.split(b"\0")[:-1] == argv


def test_a_program_is_never_written_as_an_assignment():
    assert join_argv([b"a=/../b", b"--c=d"]) == "'a=/../b' --c=d"


@pytest.mark.parametrize("line", ["a;b", "$(a)", "'a", '"a"', "a\nb", "$'\\n'"])
def test_other_syntax_is_refused(line):
    with pytest.raises(ValueError, match="not a quoted list"):
        split_argv(line)
