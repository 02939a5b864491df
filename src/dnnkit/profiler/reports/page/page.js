// Sorting, filtering and paging for the table, and tooltips for the pictures. It only moves nodes and sets text.
"use strict";

const PAGE = 200; // rows; laying out thousands at once takes seconds

// Before the body is parsed, so that the style sheet can hold the rows back until the first page is chosen.
document.documentElement.classList.add("scripted");

class Table {
  constructor(section) {
    this.body = section.querySelector("tbody");
    this.headings = [...section.querySelectorAll("th")];
    this.rows = [...this.body.rows];
    this.byId = new Map(this.rows.map((row) => [row.id, row]));
    this.ordered = this.rows;
    this.limit = PAGE;
    this.texts = new Map();
    [this.filter, this.status, this.shown, this.more] = ["filter", "status", "shown", "more"].map((id) =>
      document.getElementById(id),
    );

    this.headings.forEach((heading, column) => heading.addEventListener("click", () => this.sort(column)));
    for (const control of [this.filter, this.status]) control?.addEventListener("input", () => this.show(PAGE));
    this.more.addEventListener("click", () => this.show(this.limit * 2));
    addEventListener("beforeprint", () => this.show(Infinity));
    addEventListener("afterprint", () => this.show(PAGE));
    this.show(PAGE);
    this.body.classList.add("ready");
  }

  // Each click goes a step round: one way, the other, and back to the order of the run. Numbers start largest.
  sort(column) {
    const heading = this.headings[column];
    const numeric = heading.classList.contains("number");
    const steps = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
    const direction = steps[steps.indexOf(heading.getAttribute("aria-sort")) + 1];
    for (const each of this.headings) each.removeAttribute("aria-sort");
    if (direction) heading.setAttribute("aria-sort", direction);
    this.ordered = direction ? sorted(this.rows, column, numeric, direction === "ascending" ? 1 : -1) : this.rows;
    this.show(PAGE);
  }

  matching() {
    const words = (this.filter?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    const status = this.status?.value;
    return this.ordered.filter(
      (row) => (!status || row.dataset.status === status) && words.every((word) => this.text(row).includes(word)),
    );
  }

  text(row) {
    if (!this.texts.has(row)) {
      const parts = row.querySelectorAll("summary, dd, .reason, td:not(:first-child, .number)");
      this.texts.set(row, [...parts].map((part) => part.textContent.toLowerCase()).join(" "));
    }
    return this.texts.get(row);
  }

  show(limit, extra) {
    const matching = this.matching();
    const page = matching.slice(0, limit);
    if (extra && !page.includes(extra)) page.push(extra);
    const fragment = new DocumentFragment();
    for (const row of page) fragment.append(row);
    this.body.replaceChildren(fragment);
    this.limit = limit;
    this.more.hidden = matching.length <= limit;
    const [some, match, all] = [page, matching, this.rows].map((rows) => rows.length.toLocaleString("en"));
    const filtered = match === all ? "" : ` that match, out of ${all}`;
    this.shown.textContent =
      page.length === 0 ? "No row matches." : some === all ? "" : `Showing ${some} of ${match}${filtered}.`;
  }

  reveal(row) {
    this.show(this.limit, row);
    for (const each of this.rows) each.classList.toggle("chosen", each === row);
    row.querySelector("details").open = true;
    row.querySelector("summary").focus({ preventScroll: true });
    row.scrollIntoView({ block: "center" });
  }
}

// Failures stay first and empty cells last, whichever the direction.
function sorted(rows, column, numeric, sign) {
  const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const entries = rows.map((row) => {
    const cell = row.cells[column];
    const key = numeric ? cell.dataset.value : (cell.querySelector("summary") ?? cell).textContent;
    return { row, key, rank: (row.dataset.status === "failed" ? 0 : 2) + (key ? 0 : 1) };
  });
  entries.sort((a, b) => a.rank - b.rank || (a.key ? sign * compare(a.key, b.key) : 0));
  return entries.map((entry) => entry.row);
}

function element(name, ...content) {
  const node = document.createElement(name);
  node.append(...content);
  return node;
}

function describe(tooltip, table, row) {
  const facts = [...row.cells].flatMap((cell, column) =>
    column > 1 && cell.textContent
      ? [element("dt", table.headings[column].textContent), element("dd", cell.textContent)]
      : [],
  );
  tooltip.replaceChildren(element("b", row.querySelector("summary").textContent), element("dl", ...facts));
}

function place(tooltip, { clientX, clientY }) {
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (at, size, room) => Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size);
  tooltip.style.left = `${beside(clientX, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${beside(clientY, tooltip.offsetHeight, clientHeight)}px`;
}

function linkPictures(table) {
  const tooltip = Object.assign(element("div"), { id: "tooltip", hidden: true });
  document.body.append(tooltip);
  const rowOf = (event) => table.byId.get(`row-${event.target.closest?.("[data-row]")?.dataset.row}`);

  document.addEventListener("pointermove", (event) => {
    const row = event.pointerType === "touch" ? undefined : rowOf(event);
    tooltip.hidden = !row;
    if (row) {
      describe(tooltip, table, row);
      place(tooltip, event);
    }
  });
  document.addEventListener("scroll", () => (tooltip.hidden = true));
  document.addEventListener("click", (event) => {
    const row = rowOf(event) ?? table.byId.get(event.target.closest("a")?.hash.slice(1));
    if (row) {
      event.preventDefault();
      table.reveal(row);
    }
  });
}

document.addEventListener("DOMContentLoaded", () => {
  const section = document.getElementById("results");
  if (section) linkPictures(new Table(section));
});
