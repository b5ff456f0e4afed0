// The search field, and its list of matches.

const MOST_OPTIONS = 200;  // Enter visits the other matches too

const withoutAccentsOrCase = (text) => text.normalize("NFKD").replace(/\p{Mark}/gu, "").toLowerCase();

function wordsOf({ node, name, title, kernel }) {
  if (!node) return `${title} ${data.kernels[kernel].name}`;
  return [name, node.type, node.origin, ...node.names.map((each) => `"${each}"`)].join(" ");
}

// The items that hold `query`. Those that have it as their number or their whole name come first.
function matchesIn(stage, query) {
  const { boxes, frames } = viewOf(stage);
  const found = [...boxes, ...frames].filter((item) => (item.words ??= withoutAccentsOrCase(wordsOf(item))).includes(query));
  const isNamed = ({ words }) => words.startsWith(`${query} `) || words.includes(`"${query}"`);
  return found.sort((a, b) => isNamed(b) - isNamed(a));
}

class Search {
  #field = byId("search");
  #list = byId("results");
  #shownStage = 0;
  #foundStage = 0;
  #matches = [];
  #at = -1;

  // `mark(items)` highlights matches in the graph, and `visit(stage, item)` goes to one.
  constructor({ mark, visit }) {
    Object.assign(this, { mark, visit });
    this.#field.oninput = () => this.#run();
    this.#field.onfocus = this.#field.onblur = () => this.#openOrClose();
    this.#field.onkeydown = (event) => this.#key(event);
    this.#list.onmousedown = (event) => event.preventDefault();  // or the field would lose the focus, and close the list
  }

  showStage(stage) {
    const isVisiting = stage === this.#foundStage && this.#at >= 0;
    this.#shownStage = stage;
    if (isVisiting) this.mark(this.#matches);
    else this.#run();
  }

  // Returns whether there was anything to clear.
  clear() {
    const hadText = this.#field.value !== "";
    this.#field.value = "";
    this.#run();
    return hadText;
  }

  // What a pass has removed is still found, in the first stage.
  #run() {
    const query = withoutAccentsOrCase(this.#field.value.trim());
    const here = query ? matchesIn(this.#shownStage, query) : [], looksBack = query && !here.length;
    this.#foundStage = looksBack ? 0 : this.#shownStage;
    this.#matches = looksBack ? matchesIn(0, query) : here;
    this.#at = -1;
    this.mark(here);
    const found = this.#matches.length ? `${this.#matches.length} ${looksBack ? "in input" : "found"}` : "none found";
    byId("matches").textContent = query ? found : "";
    const options = this.#matches.slice(0, MOST_OPTIONS).map((item, at) => this.#option(item, at));
    const unlisted = this.#matches.length - options.length;
    this.#list.replaceChildren(...options, ...(unlisted ? [line(`and ${grouped(unlisted)} more`)] : []));
    this.#field.removeAttribute("aria-activedescendant");
    this.#openOrClose();
  }

  #option(item, at) {
    const where = item.node ? [...item.node.names, item.node.origin].join(", ") : "";
    const onclick = () => {
      this.#choose(at);
      this.#field.blur();
    };
    return element("div", { id: `match-${at}`, role: "option", onclick }, item.name, element("small", {}, where));
  }

  #openOrClose() {
    this.#list.hidden = !this.#matches.length || document.activeElement !== this.#field;
    this.#field.ariaExpanded = !this.#list.hidden;
  }

  #key(event) {
    if (event.isComposing) return;
    const step = { Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[event.key], count = this.#matches.length;
    if (event.key === "Escape") {
      this.clear();
      this.#field.blur();
    } else if (step && count) {
      event.preventDefault();
      this.#choose(this.#at + step < 0 ? count - 1 : (this.#at + step) % count);
    }
  }

  #choose(at) {
    byId(`match-${this.#at}`)?.removeAttribute("aria-selected");
    this.#at = at;
    byId(`match-${at}`)?.setAttribute("aria-selected", true);
    byId(`match-${at}`)?.scrollIntoView({ block: "nearest" });
    this.#field.setAttribute("aria-activedescendant", `match-${at}`);
    byId("matches").textContent = `${at + 1} of ${this.#matches.length}`;
    this.visit(this.#foundStage, this.#matches[at]);
  }
}
