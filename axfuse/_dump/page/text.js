// Words and elements. Names reach the page only as text nodes and as canvas text, so they are never read as HTML.

const MOST_LISTED = 1000;

const byId = (id) => document.getElementById(id);
const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function byteText(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 3);
  return `${Number((size / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const line = (text) => element("p", {}, text);
const link = (text, onclick) => element("button", { className: "link", onclick }, text);

// A titled list, or nothing if there are no items.
function section(title, items, show = line) {
  if (!items.length) return [];
  const rows = items.slice(0, MOST_LISTED).map((item) => show(item));
  if (items.length > MOST_LISTED) rows.push(line(`and ${grouped(items.length - MOST_LISTED)} more`));
  return [element("h3", {}, title), element("div", { className: "items", role: "group", ariaLabel: title }, ...rows)];
}
