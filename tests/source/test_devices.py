import pytest

from tpu_magic.source.devices import device_names


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("where = 'cuda' if torch.cuda.is_available() else 'cpu'", "where"),
        ("class CFG:\n    target: str = 'cuda' if cuda.device_count() else 'cpu'", "target"),
        ("config = {'on': torch.accelerator.current_accelerator() or 'cpu'}", "on"),
        ("if torch.cuda.is_available():\n    place = 'cuda'\nelse:\n    place = 'cpu'", "place"),
        ("get_ipython().run_cell_magic('time', '', 'd = pick(torch.cuda.is_available())')", "d"),
    ],
)
def test_a_name_that_is_set_by_asking_for_cuda_holds_a_device(cell, name):
    names = device_names([cell, "not python ("], [])
    assert name in names.devices and names.was_chosen_earlier and name not in names.cpu_variables | names.cpu_parts


def test_the_last_assignment_says_whether_the_cpu_was_meant():
    asking, naming = "device = 'cuda' if torch.cuda.is_available() else 'cpu'", "device = torch.device('cpu')"
    assert device_names([asking, naming], []).cpu_variables == {"device"}
    assert device_names([naming, asking], []).cpu_variables == set()


def test_a_flag_is_an_answer_that_is_used_as_a_condition():
    names = device_names(["has_gpu = count = torch.cuda.is_available()"], ["if has_gpu: model.cuda()\nprint(count)"])
    assert names.flags == {"has_gpu"}


def test_an_earlier_run_of_the_same_cell_is_no_earlier_choice():
    own = "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
    assert not device_names([f"get_ipython().run_cell_magic('tpu_train', '', {own!r})"], [own]).was_chosen_earlier
