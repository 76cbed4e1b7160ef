// Pictures that are chosen, pasted or dropped, on their way into a message.

const LONGEST_SIDE = 2048;  // of a picture as it is sent. Every turn sends the earlier ones again.

// The browser turns the picture upright. It is put on white, since JPEG has no transparency.
async function dataUrl(file) {
  const bitmap = await createImageBitmap(file), canvas = element("canvas");
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const pen = Object.assign(canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

function addThumbnail({src, alt}) {
  const button = element("button", {title: `Remove ${alt}`}, [element("img", {src, alt})]);
  button.onclick = () => button.remove();
  $("attached").append(button);
}

function attachedPictures() {
  return [...$("attached").querySelectorAll("img")].map(({src, alt}) => ({src, alt}));
}

async function attach(files) {
  $("attached").querySelectorAll(".error").forEach(error => error.remove());
  const complain = text => $("attached").append(element("span", {className: "error"}, [text]));
  if ($("attach").hidden) return complain("This model reads only text.");
  for (const file of files) {
    await dataUrl(file).then(
      src => addThumbnail({src, alt: file.name}),
      () => complain(`${file.name} is not an image that this browser can read.`),
    );
  }
}

$("attach").onclick = () => $("files").click();
$("files").onchange = () => { attach([...$("files").files]); $("files").value = ""; };
document.ondragover = event => event.preventDefault();
document.onpaste = document.ondrop = event => {
  const data = event.clipboardData ?? event.dataTransfer;
  // A copy from a document comes with a picture of itself, and its text is what is meant.
  if (!data.files.length || (event.clipboardData && data.types.includes("text/plain"))) return;
  event.preventDefault();
  attach([...data.files]);
};
