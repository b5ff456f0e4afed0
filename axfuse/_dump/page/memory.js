// What fills the device's memory: the figures, and a chart of the temporaries' lifetimes.

const ROLES = {
  input: "inputs",
  result: "results",
  variable: "variables",
  constant: "constants",
  prepared: "weights that setup kernels prepared",
};

const totalBytes = (buffers) => buffers.reduce((total, { bytes }) => total + bytes, 0);

class MemoryUse {
  constructor({ peak_bytes, slots, temporaries, held }, kernels) {
    Object.assign(this, { peak: peak_bytes, temporaries, held, room: 0 });
    this.floors = slots.map((size) => (this.room += size) - size);
    this.alive = new Array(kernels).fill(0);
    for (const { first, last, bytes } of temporaries) {
      for (let kernel = first; kernel <= last; kernel++) this.alive[kernel] += bytes;
    }
    this.fullest = this.alive.reduce((best, bytes, kernel) => (bytes > this.alive[best] ? kernel : best), 0);
  }

  // The buffers that are alive when most is, largest first.
  get atPeak() {
    const alive = this.temporaries.filter(({ first, last }) => first <= this.fullest && this.fullest <= last);
    return [...this.held, ...alive].sort((a, b) => b.bytes - a.bytes);
  }

  // Parts that add up to the peak, largest first. Temporaries take turns in buffers, which they may not fill.
  get shares() {
    const shares = Object.entries(ROLES).map(([role, name]) => (
      { name, bytes: totalBytes(this.held.filter((buffer) => buffer.role === role)) }
    ));
    shares.push({ name: "temporaries", bytes: this.alive[this.fullest] ?? 0 });
    shares.push({ name: "spare room in buffers", bytes: this.peak - totalBytes(shares) });
    return shares.filter((share) => share.bytes > 0).sort((a, b) => b.bytes - a.bytes);
  }
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// Kernels run from left to right. Each bar is a tensor's stay in its buffer, and the line is the bytes alive.
// The drawing's units are kernels across and the share of all the buffers down, so it fits any size of window.
class MemoryChart {
  #bars = new Map();
  #column = shape("rect", { class: "column", height: 1 });

  constructor(container, use, { onPick, onList }) {
    const kernels = Math.max(use.alive.length, 1), share = (bytes) => bytes / Math.max(use.room, 1);
    const plot = shape("svg", { id: "lifetimes", viewBox: `0 0 ${kernels} 1`, preserveAspectRatio: "none" });
    plot.append(this.#column);
    for (const { node, first, last, bytes, slot, offset } of use.temporaries) {
      const top = 1 - share(use.floors[slot] + offset + bytes);
      const bar = shape("rect", { x: first, y: top, width: last - first + 1, height: share(bytes) });
      bar.appendChild(shape("title", {})).append(`%${node}: ${byteText(bytes)}`);
      bar.onclick = () => onPick({ node, kernel: first });
      this.#bars.set(node, plot.appendChild(bar));
    }
    const steps = use.alive.flatMap((bytes, kernel) => [kernel, 1 - share(bytes), kernel + 1, 1 - share(bytes)]);
    plot.append(shape("polyline", { points: steps.join(" ") }));
    plot.onclick = ({ target, clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      if (target === plot) onPick({ kernel: Math.floor(((clientX - left) / width) * kernels) });
    };
    const caption = element("p", {}, "Temporaries by kernel. ", link("What fills memory?", onList));
    container.append(bytesAxis(use.room), plot, kernelAxis(use.alive.length), caption);
  }

  mark(item) {
    for (const [node, bar] of this.#bars) bar.classList.toggle("picked", node === item?.node?.id);
    const kernel = item?.kernel ?? null;
    this.#column.setAttribute("x", kernel ?? 0);
    this.#column.setAttribute("width", kernel === null ? 0 : 1);
  }
}

// Multiples of `step` up to `most`, each placed by `styleAt` its share of the axis.
function axis(id, most, step, textOf, styleAt) {
  const values = Array.from({ length: Math.floor(most / step) + 1 }, (_, number) => number * step);
  return element("div", { id }, ...values.map((value) => element("span", { style: styleAt(value) }, textOf(value))));
}

function bytesAxis(room) {
  const step = 2 ** Math.ceil(Math.log2(Math.max(room / 4, 1)));
  return axis("bytes-axis", room, step, byteText, (bytes) => `bottom: ${(100 * bytes) / Math.max(room, 1)}%`);
}

function kernelAxis(kernels) {
  const least = Math.max(kernels / 8, 1), power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((digit) => digit * power >= least);
  return axis("kernel-axis", kernels - 1, step, String, (kernel) => `left: ${(100 * (kernel + 0.5)) / kernels}%`);
}
