# An SVG with a panel for each test: both libraries against size, on logarithmic axes.
function decades(value) { return log(value) / log(10) }
function across(bytes) { return left + (right - left) * log(bytes / smallest) / log(largest / smallest) }
function up(value) { return bottom - (bottom - top) * (decades(value) - low) / (high - low) }

function label(x, y, style, words) { printf "<text x='%.1f' y='%.1f' %s>%s</text>\n", x, y, style, words }
function rule(x1, y1, x2, y2) {
    printf "<line x1='%.1f' y1='%.1f' x2='%.1f' y2='%.1f' stroke='#d0d0d0' stroke-width='0.7'/>\n", x1, y1, x2, y2
}

function curve(contender, name, colour, legend, line,    k, bytes) {
    printf "<polyline fill='none' stroke='%s' stroke-width='2' points='", colour
    for (k = 1; k <= keys[name]; k++) {
        bytes = key[name, k]
        printf "%.1f,%.1f ", across(bytes), up(shown(contender, name, bytes))
    }
    print "'/>"
    label(left + 8, top + 16 * line, "font-weight='bold' fill='" colour "'", legend)
}

function panel(name,    k, c, decade, bytes) {
    smallest = key[name, 1]
    largest = key[name, keys[name]]
    low = 99
    high = -99
    for (k = 1; k <= keys[name]; k++) {
        for (c = 0; c < 2; c++) {
            decade = int(decades(shown(c ? "rucx" : "ucx", name, key[name, k])) + 99) - 99
            if (decade < low) low = decade
            if (decade >= high) high = decade + 1
        }
    }
    label((left + right) / 2, 24, centred " font-size='14' font-weight='bold'",
        name " on " lane (is_latency(name) ? " (µs, lower is better)" : " (MiB/s, higher is better)"))
    for (decade = low; decade <= high; decade++) {
        rule(left, up(10 ^ decade), right, up(10 ^ decade))
        label(left - 6, up(10 ^ decade) + 4, "text-anchor='end'", sprintf(decade < 0 ? "%g" : "%.0f", 10 ^ decade))
    }
    for (k = 1; k <= keys[name]; k += int((keys[name] + 7) / 8)) {
        bytes = key[name, k]
        rule(across(bytes), top, across(bytes), bottom + 4)
        label(across(bytes), bottom + 18, centred, size_text(bytes))
    }
    label((left + right) / 2, bottom + 38, centred, "message size (bytes)")
    curve("ucx", name, "#d0701a", ucx, 2)
    curve("rucx", name, "#1f5fa8", "rucx", 1)
}

END {
    width = 400; left = 60; top = 40; right = 382; bottom = 270
    centred = "text-anchor='middle'"
    printf "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='320' viewBox='0 0 %d 320'", width * tests, width * tests
    printf " font-family='sans-serif' font-size='12'>\n<rect width='%d' height='320' fill='white'/>\n", width * tests
    for (t = 1; t <= tests; t++) {
        printf "<g transform='translate(%d 0)'>\n", width * (t - 1)
        panel(test[t])
        print "</g>"
    }
    print "</svg>"
}
