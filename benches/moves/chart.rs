//! The bars of `docs/speed.svg`.

const LABEL_WIDTH: f64 = 230.0;
const BAR_WIDTH: f64 = 380.0;
const ROW_HEIGHT: f64 = 22.0;
const FLOOR: &str = "the servers alone";

pub struct Phase {
    pub name: &'static str,
    pub ours: f64,
    /// NaN for one that is not installed.
    pub peers: Vec<(&'static str, f64)>,
    pub floor: Option<f64>,
}

impl Phase {
    pub fn others(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.peers.iter().copied().filter(|(_, time)| !time.is_nan()).chain(self.floor.map(|time| (FLOOR, time)))
    }
}

pub fn draw(phases: &[Phase]) -> String {
    let bars = |phase: &Phase| Vec::from_iter([("reshard", phase.ours)].into_iter().chain(phase.others()));
    let longest = phases.iter().flat_map(bars).map(|(_, time)| time).fold(0.0, f64::max);
    let (mut body, mut y) = (String::new(), 0.0);
    for phase in phases {
        y += ROW_HEIGHT * 1.4;
        body += &format!("<text x='12' y='{y:.0}' font-weight='bold'>{}</text>\n", phase.name);
        for (name, time) in bars(phase) {
            y += ROW_HEIGHT;
            let (width, end) = (BAR_WIDTH * time / longest, LABEL_WIDTH + BAR_WIDTH * time / longest + 6.0);
            let paint = match name {
                "reshard" => "fill='#0b62c4'",
                FLOOR => "fill='none' stroke='#666' stroke-dasharray='3'",
                _ => "fill='#a9b1ba'",
            };
            body += &format!(
                "<text x='{}' y='{y:.0}' text-anchor='end'>{name}</text><rect x='{LABEL_WIDTH}' y='{:.0}' width='{width:.0}' height='15' {paint}/>\
                 <text x='{end:.0}' y='{y:.0}'>{time:.2} s</text>\n",
                LABEL_WIDTH - 8.0,
                y - 12.0
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='680' height='{:.0}' font-family='sans-serif' font-size='13'>\n\
         <title>Seconds for each phase; shorter is better</title><rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        y + ROW_HEIGHT
    )
}
