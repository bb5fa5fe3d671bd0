//! The balancing that experts get when `[moe]` asks for none.

use crate::support::Launch::Alone;
use crate::support::{RUN, Scratch, repository};

const CONFIG: &str = r#"
data = { train = "mock", seq_len = 64 }
train = { steps = 4, global_batch = 2, device = "cpu" }
optimizer = { lr = 0.01 }
"#;

#[test]
fn experts_from_random_weights_get_their_routers_usual_balancing() {
    let sizes = |router| format!("hidden_size = 16, layers = 1, gdn.key_dim = 8, moe.router = '{router}'");
    let random = format!("from = '{}', init = 'random'", repository("tests/fixtures/models/deepseek-v3-odd").display());
    let cases = [
        (sizes("softmax"), "moe.aux_loss=0.01", "moe.aux_loss=0"),
        (sizes("sigmoid"), "moe.bias_update=0.001", "moe.bias_update=0"),
        (random, "moe.bias_update=0.001", "moe.bias_update=0"),
    ];
    for (model, usual, off) in cases {
        let losses = |settings: &[&str]| {
            let scratch = Scratch::with_config(&format!("model = {{ {model} }}{CONFIG}"));
            scratch.train(Alone, settings).succeeds();
            scratch.series(RUN, "loss")
        };
        let by_default = losses(&[]);
        assert_eq!(by_default, losses(&[usual]), "{model}");
        assert_ne!(by_default, losses(&[off]), "{model}");
    }
}
