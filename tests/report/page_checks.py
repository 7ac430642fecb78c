"""Scripts that list what is wrong with a page's layout."""

CUT_OFF = """[...document.querySelectorAll("td, th, svg, svg text, canvas, pre, .source")]
  .filter((node) => node.checkVisibility())
  .filter((node) => {
    const [box, frame] = [node, node.closest("svg") ?? document.body].map((part) => part.getBoundingClientRect());
    return box.width && (box.right > Math.min(innerWidth, frame.right) + 2 || box.left < frame.left - 2);
  })
  .map((node) => node.textContent.slice(0, 60))"""

COLLISIONS = """[...document.querySelectorAll("svg")].filter((svg) => svg.checkVisibility()).flatMap((svg) => {
  const texts = [...svg.querySelectorAll("text")].map((text) => [text.textContent, text.getBoundingClientRect()]);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0;
  return texts.flatMap(([a, box], n) => texts.slice(0, n).filter((b) => overlap(box, b[1])).map(([b]) => [a, b]));
})"""
