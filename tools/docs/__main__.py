from tools.docs.pages import ROOT, stale_pages

if __name__ == "__main__":
    for path, text in stale_pages().items():
        path.write_text(text, encoding="utf-8")
        print(f"Updated {path.relative_to(ROOT)}")
