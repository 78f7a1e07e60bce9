import ast
import gc

from hermes_tasks.common.python_syntax import parse_python


def test_a_parse_survives_another_that_interrupts_it():
    code, interruptions = "x = [[1], [2]]\n" * 1000, []

    def interrupt(*_):
        if not interruptions:
            interruptions.append(ast.parse("y"))

    gc.collect()
    gc.callbacks.append(interrupt)
    try:
        tree = parse_python(code)
    finally:
        gc.callbacks.remove(interrupt)
    assert (len(tree.body), len(interruptions)) == (1000, 1)
