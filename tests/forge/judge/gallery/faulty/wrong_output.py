"""Goes wrong in a different way for each number of rows."""


def run(x, norm_weight, scale):
    faults = {1: lambda: x.flatten(), 2: x.double, 3: lambda: (x, x), 4: lambda: None}
    return faults[len(x)]()
