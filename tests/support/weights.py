"""Compares two sets of weights, of NumPy or of torch."""


def largest_difference(weights, others):
    assert weights.keys() == others.keys()
    # fairseq's _float_tensor only marks a device, and holds whatever was in its memory.
    compared = [name for name in weights if not name.endswith("_float_tensor")]
    differences = [float(abs(weights[name] - others[name]).max()) for name in compared]
    assert all(each >= 0 for each in differences), "max() would pass over a NaN"
    return max(differences)
