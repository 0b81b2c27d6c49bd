"""Short text is read word by word, in `predict` and in an exported file alike."""

import numpy as np
import onnxruntime

from coverfit import BoundRegressor
from coverfit.frames.tables import as_table
from coverfit.tables.encoding import Encoder


def test_words_are_counted_whatever_their_case_and_punctuation():
    notes = [f"{'Fragile, ' * (row % 2)}parcel {'très ' * (row < 9)}secret{row}" for row in range(20)]
    encoder = Encoder.fit(as_table({"note": notes}))
    assert encoder.number_names == ("note (fragile)", "note (très)")
    assert "secret" not in repr(encoder)
    new = {"note": ["(FRAGILE)\r\nfragile!  TRÈS", "fragiles", "", None]}
    assert encoder.transform(as_table(new)).numbers.tolist() == [[2, 1], [0, 0], [0, 0], [0, 0]]


def test_categories_of_several_words_stay_whole():
    assert not Encoder.fit(
        as_table({"zone": [f"Upper {row % 9}" for row in range(90)] + ["Bay"] * 9})
    ).number_names


def test_an_exported_file_reads_the_same_words(tmp_path):
    random = np.random.default_rng(0)
    notes = [" ".join([*random.choice(["big", "small", "é", "wet"], 2), str(row)]) for row in range(80)]
    labels = [20 + 5 * note.count("big") + 3 * note.count("é") + 0.1 * random.normal() for note in notes]
    model = BoundRegressor(learner="linear", calibration_size=16).fit({"note": notes}, labels)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for new in (["Big,  É\nwet. ", " big big\n\n", "", "big\tsmall", *notes[:5]], [""]):
        (bounds,) = session.run(None, {"note": np.array(new, object)})
        np.testing.assert_allclose(bounds, model.predict({"note": new}), rtol=1e-12)
    np.testing.assert_allclose(np.diff(model.predict({"note": ["wet small", "wet Big"]})), 5, atol=0.3)
