// The panel: what the stage changed, and under it the selected item, or without one an overview of the stage.

const LEAST_ROOM = 120;  // pixels in sight for a selected item, or the panel scrolls to it

class Panel {
  #stage = null;

  // `visit(stage, item)` follows a link. `memory` is null if the graph was not compiled.
  constructor(memory, visit) {
    Object.assign(this, { memory, visit });
  }

  show(stage, item) {
    const panel = byId("panel"), hadFocus = panel.contains(document.activeElement);
    if (stage !== this.#stage) {
      this.#stage = stage;
      byId("changes").replaceChildren(...this.#changes());
    }
    const parts = !item ? this.#overview() : item.node ? this.#box(item) : this.#kernel(item.kernel, "h2");
    byId("details").replaceChildren(...parts);
    panel.classList.toggle("selected", item !== null);
    panel.scrollTop = 0;
    if (item && byId("changes").offsetHeight > panel.clientHeight - LEAST_ROOM) byId("details").scrollIntoView();
    const focusWasRemoved = hadFocus && !panel.contains(document.activeElement);
    if (focusWasRemoved) byId("details").focus({ preventScroll: true });
  }

  #link(item, text = item.name, stage = this.#stage) {
    return link(text, () => this.visit(stage, item));
  }

  #boxLink(box) {
    return this.#link(box, box.kernel === null ? box.name : `${box.name} (kernel ${box.kernel})`);
  }

  #changes() {
    const stage = this.#stage, { name, rewrites } = data.stages[stage], { added, removed } = changesOf(stage);
    let state = stage ? `after ${counted(rewrites, "rewrite")}` : "as built";
    if (showsKernels(stage)) state = `in ${counted(data.kernels.length, "kernel")}`;
    return [
      element("h2", {}, name),
      line(`${counted(viewOf(stage).ids.size, "node")} ${state}.`),
      ...section(`Added (${added.length})`, added, (box) => this.#boxLink(box)),
      ...section(`Removed (${removed.length})`, removed, (box) => this.#link(box, box.name, stage - 1)),
    ];
  }

  #overview() {
    const { boxes, frames } = viewOf(this.#stage), roots = new Set(data.stages[this.#stage].roots);
    return [
      ...section("Results", boxes.filter((box) => roots.has(box.node.id)), (box) => this.#boxLink(box)),
      ...section("Kernels", frames, (frame) => this.#link(frame)),
      ...(showsKernels(this.#stage) ? [this.#memoryAtPeak()] : []),
    ];
  }

  #memoryAtPeak() {
    const { shares, atPeak, fullest, temporaries } = this.memory;
    const amount = (bytes, what) => element("div", { className: "amount" }, element("span", {}, byteText(bytes)), what);
    const buffer = ({ node, bytes, role = "temporary", first }) => {
      const box = findItem(this.#stage, { node, kernel: first });
      if (!box) return amount(bytes, `%${node} (${role})`);
      const { op } = box.node;
      return amount(bytes, this.#link(box, op.startsWith(role) ? `%${node} ${op}` : `%${node} ${op} (${role})`));
    };
    return element(
      "div",
      { id: "at-peak", tabIndex: -1 },
      ...section("Memory", shares, ({ name, bytes }) => amount(bytes, name)),
      ...section(temporaries.length ? `Alive at the peak, in kernel ${fullest}` : "Alive at the peak", atPeak, buffer),
    );
  }

  #box(box) {
    const { node, kernel } = box, { boxes, edges } = viewOf(this.#stage);
    const sources = new Map(box.sources.map((number) => [`%${boxes[number].node.id}`, boxes[number]]));
    const operand = (text) => (sources.has(text) ? this.#boxLink(sources.get(text)) : line(text));
    const readers = edges.filter((edge) => edge.tail === box).map((edge) => edge.head);
    return [
      element("h2", {}, box.name),
      line(node.type),
      ...(showsKernels(this.#stage) ? this.#storage(box).map(line) : []),
      ...section("Made at", [node.origin]),
      ...(node.code ? [element("pre", {}, node.code)] : []),
      ...section("Names in the model", node.names),
      ...section("Operands", box.operands, operand),
      ...section("Read by", readers, (reader) => this.#boxLink(reader)),
      ...(kernel === null ? [] : this.#kernel(kernel, "h3")),
    ];
  }

  #storage({ node, kernel }) {
    if (kernel !== null && !data.kernels[kernel].outputs.includes(node.id)) return ["Never stored: it stays in the kernel."];
    const lines = [node.order ? `Stored in the order ${node.order}, the last innermost.` : "Stored as one value."];
    const stay = this.memory.temporaries.find((temporary) => temporary.node === node.id);
    if (stay) lines.push(`${byteText(stay.bytes)} in buffer ${stay.slot}, from kernel ${stay.first} to ${stay.last}.`);
    return lines;
  }

  #kernel(number, heading) {
    const kernel = data.kernels[number];
    const readers = data.kernels.flatMap(({ unfused }, reader) => (
      unfused.filter((each) => each.kernel === number).map(({ reason }) => ({ kernel: reader, reason }))
    ));
    return [
      element(heading, {}, `Kernel ${number}`),
      line(kernel.name),
      line(`${counted(kernel.work_items, "work-item")}, in groups of ${kernel.group_size}.`),
      line(`${grouped(kernel.flops)} FLOP on ${byteText(kernel.bytes_moved)}.`),
      ...(kernel.setup ? [line("It runs at the first call, and after a variable that it reads has changed.")] : []),
      ...section("Not fused with what it reads from", kernel.unfused, (each) => this.#reason(each)),
      ...section("Not fused with what reads from it", readers, (each) => this.#reason(each)),
      element("h3", {}, "OpenCL"),
      element("pre", { id: "source", tabIndex: 0, role: "region", ariaLabel: "OpenCL" }, stringAt(kernel.source)),
    ];
  }

  #reason({ kernel, reason }) {
    return element("div", { className: "reason" }, this.#link(findItem(this.#stage, { kernel })), line(`${reason}.`));
  }
}
