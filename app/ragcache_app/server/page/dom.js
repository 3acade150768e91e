// Building elements. Strings become text nodes, so nothing from a document or a model is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** `tag("p.quiet", ...)`. Children that are falsy are left out. */
export function tag(selector, ...children) {
  const [name, ...classes] = selector.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export const busy = (text) => tag("p.quiet.busy", text);
export const failure = (error) => Object.assign(tag("p.error", error.message), { role: "alert" });

/** Parts side by side, each `{origin, size}`. */
export function strip(parts, label) {
  const cells = parts.map(({ origin, size }) => {
    const cell = tag(`span.${origin}`);
    cell.style.flexGrow = size;
    return cell;
  });
  return Object.assign(tag("div.strip", cells), { role: "img", ariaLabel: label });
}

export const number = (value) => Math.round(value).toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
export const duration = (ms) => (ms < 1000 ? `${number(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
