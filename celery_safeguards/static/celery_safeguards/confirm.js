// A browser shows the answer to the last click, and it is the first that does the work.
{
    let isSent = false;
    document.addEventListener("submit", (event) => {
        if (event.target.id === "confirmation") {
            if (isSent) event.preventDefault();
            isSent = true;
        }
    });
    // The Back button brings a page back as it was left.
    window.addEventListener("pageshow", () => { isSent = false; });
}
