// Light or dark: the system's choice, until the user makes the other one.

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
}

export function switchTheme() {
  const opposite = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (localStorage.getItem("theme") === opposite) localStorage.removeItem("theme");
  else localStorage.setItem("theme", opposite);
  applyTheme();
}
