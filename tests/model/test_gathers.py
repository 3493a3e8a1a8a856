from helpers import on_eight_devices


def test_embeddings_and_chosen_positions_are_right_on_meshes_of_three_axes():
    assert on_eight_devices("model/on_gathers.py") == []
