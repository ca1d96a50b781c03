// Every page's script: its actions, its live parts, the theme, and reading a chart by pointer or by keyboard.

import "./actions.js";

document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("toolway-theme", root.dataset.theme);
});

// On a phone, the filters would fill the screen.
const phone = matchMedia("(max-width: 800px)");
const fold = () => document.querySelectorAll(".fold").forEach((each) => (each.open = !phone.matches));
phone.addEventListener("change", fold);
fold();

const positions = new WeakMap();

document.addEventListener("pointerover", ({ target }) => {
  const chart = target.closest(".chart");
  if (chart) chart.querySelector(".reading").value = target.dataset.reading ?? "";
});

document.addEventListener("keydown", ({ target, key }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (!step || !target.matches(".chart")) return;
  const slots = target.querySelectorAll("[data-reading]");
  const position = Math.max(0, Math.min((positions.get(target) ?? slots.length) + step, slots.length - 1));
  positions.set(target, position);
  target.querySelector(".reading").value = slots[position].dataset.reading;
});
