// Line icons on a grid of 24.

const SVG = "http://www.w3.org/2000/svg";
const PATHS = {
  alert: "M12 4 3 20h18zM12 10v4M12 17v.1",
  attach: "M19 11l-7.5 7.5a4.5 4.5 0 0 1-6.4-6.4L13 4.2a3 3 0 0 1 4.3 4.3l-7.6 7.6a1.5 1.5 0 0 1-2.2-2.2L14 7.5",
  branch: "M6.5 3.5v12a2.5 2.5 0 1 0 .01 0M17.5 8.5a2.5 2.5 0 1 0-.01 0c0 5-3 8.5-8.5 9.5",
  check: "M5 12.5l4.5 4.5L19 7.5",
  chevron: "M9 6l6 6-6 6",
  close: "M6 6l12 12M18 6 6 18",
  compact: "M4 12h16M9 4l3 3.5L15 4M9 20l3-3.5 3 3.5",
  copy: "M9 9h11v11H9zM15 9V4H4v11h5",
  down: "M12 5v14M6 13l6 6 6-6",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  menu: "M4 7h16M4 12h16M4 17h16",
  more: "M5 11.5v1M12 11.5v1M19 11.5v1",
  plus: "M12 5v14M5 12h14",
  pulse: "M3 12h4l3-7 4 14 3-7h4",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM16 16l4 4",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  theme: "M20 14.5A8.2 8.2 0 0 1 9.5 4 8.3 8.3 0 1 0 20 14.5z",
};

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("class", `icon icon-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return svg;
}
