"""Random recurrent programs: several loops, with weights, counters, caches and gradients."""

import axfuse as af


class Recurrences:
    """`leaves` makes the data and the weights, as `compiling.Leaves` does."""

    def __init__(self, rng, leaves):
        self._rng, self._leaves = rng, leaves
        self._rows, self._width = rng.choice([1, 1, 2, 5]), rng.choice([8, 17, 32])
        self._trips = rng.choice([4, 5, 9])
        self.data = leaves.data(T=self._trips, N=self._rows, C=self._width)
        self._weights = [leaves.weight(C=self._width, K=self._width) for _ in range(3)]

    def outputs(self):
        rng, sequences, results = self._rng, [self.data], []
        differentiable = rng.random() < 0.4
        for _ in range(rng.randint(1, 3)):
            lasts, rows = self._loop(rng.choice(sequences), depth=0, may_end=not differentiable)
            sequences += rows
            results += [*rng.sample(lasts, rng.randint(1, len(lasts))), *rows]
        if not differentiable:
            return results
        loss = sum(af.sum(af.sin(x), x.axes.names) for x in results if x.dtype == "float32")
        return [*results[:1], *af.grad(loss + af.sum(self.data, ("T", "N", "C")), [self.data, *self._weights])]

    def _layer(self, x, weights):
        return af.dot(x, self._rng.choice(weights), "C").rename(K="C") / self._width**0.5

    def _loop(self, xs, depth, may_end):
        rng, trips = self._rng, self._trips
        first = {
            "state": xs[{"T": 0}] if rng.random() < 0.5 else af.full(xs.axes.without("T"), 0.5),
            "weight": self._weights[0],
            "count": rng.choice([0, 0, 2]),
        }
        if rng.random() < 0.5:
            lengths = {"L": 2**14 // (self._rows * self._width), "N": self._rows, "C": self._width}
            names = rng.sample(list(lengths), 3)
            first["cache"] = af.full({name: lengths[name] for name in names}, 0.25)

        def step(carry, row):
            values, following = (
                self._values(carry, row, xs, depth),
                dict(carry, count=carry["count"] + rng.choice([1, 2])),
            )
            if "cache" in carry:
                following["cache"] = self._cached(carry, values)
            following["state"] = af.tanh(values[-1] + rng.choice(values))
            weights = [carry["weight"], *self._weights]
            rows = [rng.choice([following["state"], *values]) for _ in range(rng.randint(0, 2))]
            return following, [self._layer(y, weights) if rng.random() < 0.5 else y for y in rows]

        if may_end and rng.random() < 0.25:
            last = af.while_loop(lambda x: x["count"] < trips, lambda x: step(x, xs[{"T": x["count"]}])[0], first)
            return list(last.values()), []
        last, rows = af.scan(step, first, xs, "T", reverse=rng.random() < 0.4)
        return list(last.values()), rows

    def _values(self, carry, row, xs, depth):
        rng, weights, values = self._rng, [carry["weight"], *self._weights], [carry["state"], row]
        makers = [
            lambda x: self._layer(x, weights),
            lambda x: self._layer(x, weights) + rng.choice(values),
            lambda x: af.softmax(x, "C"),
            lambda x: af.take(xs, carry["count"] % self._trips, "T") * x,
            lambda _: self._layer(af.take(xs, carry["count"] % self._trips, "T"), weights),
            lambda x: af.concat([x[{"C": slice(3, None)}], af.pad(x, {"C": (1, 0)})[{"C": slice(3)}]], "C"),
            lambda x: af.mean(self._layer(xs, weights) + x[{"N": 0}], "T"),
            lambda x: af.cond(carry["count"] > 3, lambda: self._layer(x, weights), lambda: -x),
        ]
        if not depth:
            makers.append(lambda x: self._loop(xs * x if rng.random() < 0.5 else xs, 1, False)[0][0] * x)
        for _ in range(rng.randint(1, 4)):
            values.append(rng.choice(makers)(rng.choice(values)))
        return values

    def _cached(self, carry, values):
        """It adds to `values` what it reads from the cache, before and after it writes."""
        rng, cache, at = self._rng, carry["cache"], carry["count"]
        readers = [lambda x: af.take(x, at // 2, "L"), lambda x: af.mean(x, "L"), lambda x: x[{"L": 2}]]
        writers = [
            lambda x, row: af.set_slice(x, {"L": at}, row),
            lambda x, row: af.set_slice(x, {"L": at + 1, "C": slice(4)}, row[{"C": slice(4)}]),
            lambda x, row: af.set_slice(x, {"L": 2}, row),
            lambda x, row: af.scatter(x, at, row, "L", add=rng.random() < 0.5),
            lambda x, _: af.set_slice(x, {"L": slice(1, 4)}, x[{"L": slice(3)}]),
        ]
        versions = [cache]
        for _ in range(rng.randint(1, 2)):
            values += [rng.choice(readers)(rng.choice(versions))] * (rng.random() < 0.4)
            versions.append(rng.choice(writers)(versions[-1], rng.choice(values)))
        for _ in range(rng.randint(0, 2)):
            values.append(rng.choice(readers)(rng.choice(versions)) + values[-1])
        return versions[-1]
