"""The colours of every figure."""

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, YELLOW = "#56B4E9", "#F0E442"
INK, GREY, PALE = "#222222", "#8a8a8a", "#eeeeee"
# Lighter, so that black digits show on them. Nine, so a power-of-two grid never lines them up.
PROGRAM_COLOURS = (
    "#8ecbf0",
    "#f3c566",
    "#66c5ab",
    "#e0afca",
    "#f5ee8e",
    "#eb9e66",
    "#b5b5e6",
    "#b8de8f",
    "#d2b48c",
)
PART_COLOURS = ("#e4d7f2", "#b99bdb", "#f3dcea", "#d29ac0")  # for one program's warps or accesses
RIGHT, WRONG = PROGRAM_COLOURS[0], "#f08a4b"  # for elements that are as they should be, or not
