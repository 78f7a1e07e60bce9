"""Commands that change a session's shell and home folder, and what later commands must then print."""

SET_UP_SHELL = """mkdir -p src; cd src; export STAGE=only-in-the-store PATH=$PWD/bin:$PATH; unset PAGER
greet() { echo hi; }; alias ll='echo long'"""
SHOW_SHELL = 'echo "${PWD##*/} $STAGE ${PAGER-unset} $(greet)"; ll; [[ :$PATH == *:$PWD/bin:* ]]'
SHELL = "src only-in-the-store unset hi\nlong"
SET_UP_HOME = """git config --global user.name Tester; mkdir -p ~/.local/bin ~/.cache/{pip,models}
printf '#!/bin/sh\\necho tool' > ~/.local/bin/tool; chmod +x ~/.local/bin/tool; PATH=$PATH:~/.local/bin
touch ~/.cache/{pip,models}/file "${TMPDIR:-/tmp}/temporary" """
SHOW_HOME = 'git config --global user.name; tool; ls ~/.cache/models; ! test -e "${TMPDIR:-/tmp}/temporary"'
HOME = "Tester\ntool\nfile"
