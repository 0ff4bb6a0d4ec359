"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];
const linesOf = (element) => element.dataset.lines.split(" ").filter(Boolean);

// Scrolls the panel alone, and only if the element is out of sight.
function reveal(panel) {
  const box = panel.getBoundingClientRect();
  const chosen = [...panel.querySelectorAll(".chosen")].map((each) => each.getBoundingClientRect());
  if (chosen.length && !chosen.some((each) => each.top >= box.top && each.bottom <= box.bottom)) {
    panel.scrollTop += chosen[0].top - box.top - box.height / 3;
  }
}

// Marks some source lines, and shows the kernels that `matches` accepts.
function choose(lines, matches, caption) {
  for (const each of all(".line")) each.classList.toggle("chosen", lines.includes(each.dataset.line));
  for (const each of all(".node")) each.classList.toggle("chosen", matches(each));
  for (const each of all(".span")) {
    each.classList.toggle("chosen", linesOf(each).some((line) => lines.includes(line)));
  }
  const shown = all(".kernel").filter(matches);
  for (const each of all(".kernel")) {
    each.hidden = !shown.includes(each);
    each.open = each === shown[0];
  }
  const nothing = document.getElementById("nothing");
  nothing.hidden = shown.length > 0;
  nothing.textContent = "No kernel comes from this line.";
  document.getElementById("chosen").textContent =
    `${caption}${shown.length} kernel${shown.length === 1 ? "" : "s"}`;
  document.getElementById("code").scrollTop = 0;
  all("#source, #graph").forEach(reveal);
}

function activate(target) {
  const element = target.closest(".line, .node, .span");
  if (!element) return;
  const lines = element.dataset.line ? [element.dataset.line] : linesOf(element);
  if (element.dataset.kernel) {
    choose(lines, (each) => each.dataset.kernel === element.dataset.kernel, "");
  } else {
    const caption = lines.length ? `line ${lines.map((each) => each.split(":")[1]).join(", ")}: ` : "";
    choose(lines, (each) => linesOf(each).some((line) => lines.includes(line)), caption);
  }
}

document.addEventListener("click", (event) => activate(event.target));
document.addEventListener("keydown", (event) => event.key === "Enter" && activate(event.target));
