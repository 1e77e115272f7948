"""Fits a line, and then trips over a leftover of Python 2. `make demo` submits it, to show a verdict and its page."""

import random

points = [(x, 3 * x - 1 + random.gauss(0, 0.1)) for x in (random.uniform(-1, 1) for _ in range(200))]
model = {"slope": 0.0, "offset": 0.0}
for epoch in range(1, 4):
    errors = []
    for x, y in points:
        errors.append(model["slope"] * x + model["offset"] - y)
        model["slope"] -= 0.01 * errors[-1] * x
        model["offset"] -= 0.01 * errors[-1]
    print(f"epoch {epoch}: loss {sum(error**2 for error in errors) / len(errors):.3f}")

for name, value in model.iteritems():
    print(name, value)
