"""A primus-rt model in plain PyTorch: any mix of GDN, KDA, Mamba2, attention, MLA, convolutions and experts.

`config.spec` describes it. Load it with `AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)`.
In shapes, B is sequences, T tokens, H heads, K the key and V the value width of a head.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

Spec = dict[str, Any]
CHUNK = 32
SELECTION_BIAS = "e_score_correction_bias"
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}


class PrimusRtConfig(PretrainedConfig):
    model_type = "primus_rt"


@dataclass
class Past:
    """What the layers keep of earlier tokens: keys and values, convolution inputs and recurrent states."""

    length: int = 0
    kept: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.kept = {key: value[rows.to(value.device)] for key, value in self.kept.items()}


@dataclass
class Context:
    positions: Tensor  # [B, T]
    real: Tensor  # [B, past + T]: false at padding
    past: Past | None

    def recall(self, layer: nn.Module, name: str) -> Tensor | None:
        return None if self.past is None else self.past.kept.get((layer, name))

    def keep(self, layer: nn.Module, name: str, value: Tensor) -> None:
        if self.past is not None:
            self.past.kept[layer, name] = value

    def without_padding(self, x: Tensor) -> Tensor:
        return x * self.real[:, -x.shape[1] :, None].to(x)


class RmsNorm(nn.Module):
    """Normalizes each stretch of `span` channels, by default all."""

    def __init__(self, width: int, eps: float, plus_one: bool = False, span: int | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.offset = float(plus_one)
        self.span = span or width
        self.weight = nn.Parameter(torch.full((width,), 1 - self.offset))

    def forward(self, x: Tensor) -> Tensor:
        y = F.rms_norm(x.float().unflatten(-1, (-1, self.span)), (self.span,), eps=self.eps).flatten(-2)
        return (y.unflatten(-1, (-1, len(self.weight))) * (self.weight.float() + self.offset)).flatten(-2).to(x.dtype)


class CausalConv(nn.Conv1d):
    def __init__(self, width: int, taps: int, bias: bool = False) -> None:
        super().__init__(width, width, taps, groups=width, bias=bias)

    def after_history(self, x: Tensor, context: Context) -> Tensor:
        x = context.without_padding(x).mT
        history = context.recall(self, "inputs")
        both = F.pad(x, (self.kernel_size[0] - 1, 0)) if history is None else torch.cat([history, x], -1)
        context.keep(self, "inputs", both[..., x.shape[-1] :].clone())
        return self(both).mT


def stream_norm(model: Spec) -> nn.Module:
    if model["norm"] == "layer":
        return nn.LayerNorm(model["hidden_size"], model["norm_eps"])
    return RmsNorm(model["hidden_size"], model["norm_eps"], model["norm"] == "rms_plus_one")


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, T, H * K] to [B, H, T, K]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def frequencies(rope: Spec) -> Tensor:
    """Radians per token for each pair of channels. A scaling slows all but the share that it keeps."""
    dim = rope["dim"]
    theta = rope["theta"]
    scaling = rope["scaling"]
    pairs = torch.arange((dim + 1) // 2, dtype=torch.float64, device="cpu")
    plain = theta ** (-2 * pairs / dim)
    kept = torch.zeros_like(pairs)
    if scaling["kind"] == "dynamic":
        kept += 1
    elif scaling["kind"] == "llama3":
        low = scaling["low_freq_factor"]
        high = scaling["high_freq_factor"]
        kept = (scaling["original_length"] * plain / math.tau - low) / (high - low)
    elif scaling["kind"] == "yarn":
        cycles = (scaling["original_length"] / (scaling[turns] * math.tau) for turns in ("beta_fast", "beta_slow"))
        first, last = (dim * math.log(count) / (2 * math.log(theta)) for count in cycles)
        first, last = (math.floor(first), math.ceil(last)) if scaling["truncate"] else (first, last)
        first = max(first, 0)
        last = min(last, dim - 1)
        kept = 1 - (pairs - first) / (last - first or 0.001)
    return torch.lerp(plain / scaling.get("factor", 1), plain, kept.clamp(0, 1)).float()


def rotate(x: Tensor, rope: Spec, context: Context) -> Tensor:
    """RoPE on the first channels of [B, H, T, K]."""
    angles = context.positions[:, None, :, None].to(x.device) * frequencies(rope).to(x.device)
    scaling = rope["scaling"]
    turned = 2 * angles.shape[-1]
    scale = 1 + 0.1 * math.log(max(scaling["factor"], 1)) if scaling["kind"] == "yarn" else 1
    cos, sin = ((scaling.get("attention_factor") or scale) * wave for wave in (angles.cos(), angles.sin()))
    a, b = (x[..., 0:turned:2], x[..., 1:turned:2]) if rope["interleaved"] else x[..., :turned].chunk(2, -1)
    # The order of the channels does not matter, since q and k get the same one.
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., turned:]], -1).to(x.dtype)


def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, context: Context, spec: Spec) -> Tensor:
    def after_past(name: str, x: Tensor) -> Tensor:
        old = context.recall(layer, name)
        x = x if old is None else torch.cat([old, x], 2)
        context.keep(layer, name, x)
        return x.repeat_interleave(q.shape[1] // x.shape[1], 1)

    k = after_past("keys", k)
    v = after_past("values", v)
    visible = None
    if spec.get("window") or q.shape[2] < k.shape[2] or not context.real.all():
        places = torch.arange(k.shape[2], device=q.device)
        age = places[-q.shape[2] :, None] - places
        real = context.real[:, None, None].to(q.device)
        visible = (age == 0) | (real & (age > 0) & (age < (spec.get("window") or len(places))))
    return join_heads(
        F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, scale=spec.get("scale"))
    )


def recur(layer: nn.Module, qkv: list[Tensor], gates: list[Tensor], context: Context, delta: bool) -> Tensor:
    """Per token `S *= exp(g)`, `S += beta k (v - Sᵀk)ᵀ` and `o = Sᵀq`; without `delta`, `S += beta k vᵀ`.

    The gates are g, [B, T, H] or [B, T, H * K], and beta, [B, T, H]. It takes a chunk of tokens at once.
    """
    rows, _, heads = gates[1].shape
    inputs = [x.float().repeat_interleave(heads // x.shape[1], 1) for x in qkv]
    inputs += [split_heads(context.without_padding(x.float()), heads) for x in gates]
    state = context.recall(layer, "state")
    outputs = []
    if state is None:
        state = inputs[0].new_zeros(rows, heads, qkv[1].shape[-1], qkv[2].shape[-1])
    for q, k, v, g, beta in zip(*(x.split(CHUNK, 2) for x in inputs), strict=True):
        g = g.cumsum(2)
        is_later = torch.ones(g.shape[2], g.shape[2], dtype=torch.bool, device=g.device).triu(1)
        decay = (g[:, :, :, None] - g[:, :, None]).masked_fill(is_later[..., None], -math.inf).exp()
        update = beta * (v - (k * g.exp()) @ state if delta else v)
        if delta:
            overlap = beta * decayed_products(k, k, decay).tril(-1)
            update = torch.linalg.solve_triangular(overlap, update, upper=False, unitriangular=True)
        outputs.append((q * g.exp()) @ state + decayed_products(q, k, decay) @ update)
        state = g[:, :, -1:].exp().mT * state + (k * decay[:, :, -1]).mT @ update
    context.keep(layer, "state", state)
    return join_heads(torch.cat(outputs, 2))


def decayed_products(a: Tensor, b: Tensor, decay: Tensor) -> Tensor:
    """Each token's `a` times each token's `b`, under the decay between them: [B, H, T, T, K or 1]."""
    return a @ b.mT * decay[..., 0] if decay.shape[-1] == 1 else (a[:, :, :, None] * b[:, :, None] * decay).sum(-1)


class DeltaMixer(nn.Module):
    """Gated DeltaNet, or Kimi Delta Attention with its decay per channel and its low-rank gates."""

    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        hidden = model["hidden_size"]
        heads = spec["value_heads"]
        rank = spec["value_dim"]
        keys = spec["key_heads"] * spec["key_dim"]
        values = heads * rank
        is_kda = spec["kind"] == "kda"
        for name, width in [("q", keys), ("k", keys), ("v", values)]:
            setattr(self, f"{name}_proj", nn.Linear(hidden, width, False))
            setattr(self, f"{name}_conv1d", CausalConv(width, spec["conv_size"]) if spec["conv_size"] else None)

        def gate(width: int, bias: bool) -> nn.Module:
            if not is_kda:
                return nn.Linear(hidden, width, False)
            return nn.Sequential(nn.Linear(hidden, rank, False), nn.Linear(rank, width, bias))

        self.decay_name, decays = ("f_proj", heads * spec["key_dim"]) if is_kda else ("a_proj", heads)
        setattr(self, self.decay_name, gate(decays, False))
        self.g_proj = None if spec["output_gate"] == "none" else gate(values, not spec.get("unbiased_gate"))
        self.b_proj = nn.Linear(hidden, heads, False)
        self.o_proj = nn.Linear(values, hidden, False)
        self.A_log = nn.Parameter(torch.zeros(heads))
        self.dt_bias = nn.Parameter(torch.zeros(decays))
        self.o_norm = RmsNorm(rank, spec["norm_eps"] or model["norm_eps"])

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        heads = {"q": self.spec["key_heads"], "k": self.spec["key_heads"], "v": len(self.A_log)}
        q, k, v = (split_heads(convolved(self, name, x, context), count).float() for name, count in heads.items())
        q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
        a = getattr(self, self.decay_name)(x).float() + self.dt_bias
        rate = self.A_log.float().exp().repeat_interleave(a.shape[-1] // len(self.A_log))
        g = -rate * F.softplus(a) if spec["lower_bound"] is None else spec["lower_bound"] * (rate * a).sigmoid()
        beta = self.b_proj(x).float().sigmoid() * (2 if spec["negative_eigenvalues"] else 1)
        o = self.o_norm(recur(self, [q * spec["key_dim"] ** -0.5, k, v], [g, beta], context, delta=True))
        if self.g_proj is not None:
            o = o * (F.silu if spec["output_gate"] == "silu" else F.sigmoid)(self.g_proj(x).float())
        return self.o_proj(o.to(x.dtype))


def convolved(layer: nn.Module, name: str, x: Tensor, context: Context) -> Tensor:
    """`x` through the layer's projection of this name, its convolution if it has one, and SiLU."""
    x = getattr(layer, f"{name}_proj")(x)
    conv = getattr(layer, f"{name}_conv1d")
    return F.silu(x if conv is None else conv.after_history(x, context))


class Mamba2(nn.Module):
    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        hidden = model["hidden_size"]
        heads = spec["heads"]
        bias = spec["bias"]
        inner = heads * spec["head_dim"]
        state = spec["groups"] * spec["state_size"]
        for name, width in [("x", inner), ("b", state), ("c", state)]:
            setattr(self, f"{name}_proj", nn.Linear(hidden, width, bias))
            setattr(self, f"{name}_conv1d", CausalConv(width, spec["conv_size"], spec["conv_bias"]))
        self.z_proj = nn.Linear(hidden, inner, bias)
        self.dt_proj = nn.Linear(hidden, heads, bias)
        self.A_log, self.dt_bias, self.D = (nn.Parameter(torch.zeros(heads)) for _ in range(3))
        self.o_norm = RmsNorm(inner, model["norm_eps"], span=inner if spec.get("whole_norm") else inner // spec["groups"])
        self.o_proj = nn.Linear(inner, hidden, bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        heads = {"c": self.spec["groups"], "b": self.spec["groups"], "x": len(self.D)}
        qkv = [split_heads(convolved(self, name, x, context), count) for name, count in heads.items()]
        step = F.softplus(self.dt_proj(x).float() + self.dt_bias).clamp(spec["min_time_step"], spec["max_time_step"])
        y = recur(self, qkv, [-self.A_log.float().exp() * step, step], context, delta=False)
        y = (y + join_heads(self.D[:, None, None] * qkv[2])) * F.silu(self.z_proj(x).float())
        return self.o_proj(self.o_norm(y).to(x.dtype))


class Attention(nn.Module):
    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        hidden = model["hidden_size"]
        bias = spec["input_bias"]
        queries = spec["heads"] * spec["head_dim"]
        keys = spec["kv_heads"] * spec["head_dim"]
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, width, bias) for width in (queries, keys, keys))
        self.g_proj = nn.Linear(hidden, queries, bias) if spec["output_gate"] else None
        self.o_proj = nn.Linear(queries, hidden, spec["output_bias"])

        def norm(all_heads: int) -> nn.Module:
            width = {"none": None, "head": spec["head_dim"], "all": all_heads}[spec["qk_norm"]]
            return RmsNorm(width, model["norm_eps"], model["norm"] == "rms_plus_one") if width else nn.Identity()

        self.q_norm = norm(queries)
        self.k_norm = norm(keys)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        q = split_heads(self.q_norm(self.q_proj(x)), spec["heads"])
        k, v = (split_heads(y, spec["kv_heads"]) for y in (self.k_norm(self.k_proj(x)), self.v_proj(x)))
        if spec["rope"]:
            q = rotate(q, spec["rope"], context)
            k = rotate(k, spec["rope"], context)
        o = attend(self, q, k, v, context, spec)
        return self.o_proj(o if self.g_proj is None else o * self.g_proj(x).sigmoid())


class Mla(nn.Module):
    """Multi-head latent attention. A head of q or k is `plain | rotary`, and all heads share k's rotary part."""

    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        hidden = model["hidden_size"]
        heads = spec["heads"]
        rank = spec["kv_rank"]
        queries = heads * (spec["plain_dim"] + spec["rope"]["dim"])
        values = heads * spec["value_dim"]
        bias = spec.get("bias", False)
        eps = spec.get("norm_eps") or model["norm_eps"]
        if q_rank := spec["q_rank"]:
            self.q_a_proj = nn.Linear(hidden, q_rank, bias)
            self.q_b_proj = nn.Linear(q_rank, queries, False)
            self.q_a_norm = RmsNorm(q_rank, eps)
        else:
            self.q_proj = nn.Linear(hidden, queries, False)
        self.kv_a_proj = nn.Linear(hidden, rank, bias)
        self.kv_a_norm = RmsNorm(rank, eps)
        self.k_b_proj = nn.Linear(rank, heads * spec["plain_dim"], False)
        self.v_b_proj = nn.Linear(rank, values, False)
        self.k_rope_proj = nn.Linear(hidden, spec["rope"]["dim"], bias)
        self.o_proj = nn.Linear(values, hidden, bias)

    def turn(self, x: Tensor, context: Context) -> Tensor:
        return x if self.spec.get("unrotated") else rotate(x, self.spec["rope"], context)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        heads = self.spec["heads"]
        latent = self.kv_a_norm(self.kv_a_proj(x))
        q = split_heads(self.q_b_proj(self.q_a_norm(self.q_a_proj(x))) if spec["q_rank"] else self.q_proj(x), heads)
        q = torch.cat([q[..., : spec["plain_dim"]], self.turn(q[..., spec["plain_dim"] :], context)], -1)
        k_rotary = self.turn(self.k_rope_proj(x)[:, None], context).expand(-1, heads, -1, -1)
        k = torch.cat([split_heads(self.k_b_proj(latent), heads), k_rotary], -1)
        gain = 1 + 0.1 * spec.get("yarn_strength", 0) * math.log(max(spec["rope"]["scaling"].get("factor", 1), 1))
        v = split_heads(self.v_b_proj(latent), heads)
        scale = gain**2 * q.shape[-1] ** -0.5
        return self.o_proj(attend(self, q, k, v, context, {"scale": scale}))


class GatedConv(nn.Module):
    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        hidden = model["hidden_size"]
        self.x_proj, self.b_proj, self.c_proj, self.o_proj = (nn.Linear(hidden, hidden, spec["bias"]) for _ in range(4))
        self.conv1d = CausalConv(hidden, spec["size"], spec["bias"])

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.o_proj(self.c_proj(x) * self.conv1d.after_history(self.b_proj(x) * self.x_proj(x), context))


class Mlp(nn.Module):
    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        hidden = model["hidden_size"]
        size = spec["size"]
        bias = spec["bias"]
        self.activation = ACTIVATIONS[spec["activation"]]
        self.gate_proj = nn.Linear(hidden, size, bias) if spec["gated"] else None
        self.up_proj = nn.Linear(hidden, size, bias)
        self.down_proj = nn.Linear(size, hidden, bias)

    def forward(self, x: Tensor, _: Context) -> Tensor:
        up = self.up_proj(x)
        inner = self.activation(up) if self.gate_proj is None else self.activation(self.gate_proj(x)) * up
        return self.down_proj(inner)


class Router(nn.Linear):
    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__(model["hidden_size"], spec["experts"], False)
        self.spec = spec
        if spec["router"] == "sigmoid":
            bias = torch.zeros(spec["experts"], dtype=torch.float32)
            self.register_parameter(SELECTION_BIAS, nn.Parameter(bias, requires_grad=False))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts of each row of `x`, and their weights."""
        spec = self.spec
        logits = F.linear(x.float(), self.weight.float())
        scores = logits.sigmoid() if spec["router"] == "sigmoid" else logits.softmax(-1)
        groups = (scores + getattr(self, SELECTION_BIAS, 0)).unflatten(-1, (spec["groups"], -1))
        ranks = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
        is_out = torch.ones_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(spec["top_groups"]).indices, False)
        chosen = groups.masked_fill(is_out[..., None], -math.inf).flatten(1).topk(spec["top_k"]).indices
        weights = scores.gather(1, chosen)
        return chosen, spec["scale"] * (weights / (weights.sum(-1, True) + 1e-20) if spec["normalize"] else weights)


class Moe(nn.Module):
    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        hidden = model["hidden_size"]
        spec = {"activation": "silu", "gated": True, "latent": None, "bias": False, **spec}
        latent = spec["latent"]
        self.latent_in_proj = nn.Linear(hidden, latent, spec["bias"]) if latent else nn.Identity()
        self.latent_out_proj = nn.Linear(latent, hidden, spec["bias"]) if latent else nn.Identity()
        routed_model = {"hidden_size": latent or hidden}
        self.gate = Router(model, spec)
        shared = spec["shared"]
        self.experts = nn.ModuleList(Mlp(routed_model, spec | {"bias": False}) for _ in range(spec["experts"]))
        self.shared_experts = Mlp(model, spec | {"size": shared["size"]}) if shared else None
        self.shared_expert_gate = nn.Linear(hidden, 1, False) if shared and shared["gated"] else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rows = x.flatten(0, 1)
        chosen, weights = self.gate.route(rows)
        latents = self.latent_in_proj(rows)
        y = torch.zeros_like(latents)
        for number in chosen.unique().tolist():
            tokens, turns = torch.where(chosen == number)
            output = self.experts[number](latents[tokens], context) * weights[tokens, turns, None]
            y = y.index_add(0, tokens, output.to(y.dtype))
        y = self.latent_out_proj(y)
        if self.shared_experts is not None:
            gate = 1 if self.shared_expert_gate is None else self.shared_expert_gate(rows).sigmoid()
            y = y + gate * self.shared_experts(rows, context)
        return y.view_as(x)


MIXERS: dict[str, Any] = {
    "gdn": DeltaMixer,
    "kda": DeltaMixer,
    "mamba2": Mamba2,
    "attention": Attention,
    "mla": Mla,
    "conv": GatedConv,
}
MLPS: dict[str, Any] = {"dense": Mlp, "moe": Moe}


class Layer(nn.Module):
    """Runs `x += residual_scale * post_norm(op(pre_norm(x)))` for each sublayer in turn."""

    def __init__(self, model: Spec, spec: Spec) -> None:
        super().__init__()
        self.sublayers: list[tuple[list[str], float]] = []  # the names of its modules in order, and its scale
        counts = {"mixer": 0, "mlp": 0}
        for sublayer in spec["sublayers"]:
            [(role, op)] = sublayer["op"].items()
            counts[role] += 1
            stem, kinds = ("attn", MIXERS) if role == "mixer" else ("mlp", MLPS)
            name = stem if counts[role] == 1 else f"{stem}{counts[role]}"
            modules = {f"{name}_norm": stream_norm(model)} if sublayer["pre_norm"] else {}
            modules[name] = kinds[op["kind"]](model, op)
            if sublayer["post_norm"]:
                modules[f"{name}_post_norm" if sublayer["pre_norm"] else f"{name}_norm"] = stream_norm(model)
            for key, module in modules.items():
                self.add_module(key, module)
            self.sublayers.append((list(modules), sublayer["residual_scale"]))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for names, scale in self.sublayers:
            y = x
            for name in names:
                module = getattr(self, name)
                y = module(y) if name.endswith("_norm") else module(y, context)
            x = x + scale * y
        return x


class Backbone(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden = spec["hidden_size"]
        positions = spec["learned_positions"]
        self.embeddings = nn.Embedding(spec["vocab_size"], hidden, spec["pad_token"])
        self.embedding_scale = spec.get("embedding_scale", 1)
        self.positions = nn.Embedding(positions, hidden) if positions else None
        self.layers = nn.ModuleList(Layer(spec, layer) for layer in spec["layers"])
        self.norm = stream_norm(spec)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        x = self.embedding_scale * self.embeddings(tokens)
        if self.positions is not None:
            x = x + self.positions(context.positions)
        for layer in self.layers:
            x = layer(x, context)
        return self.norm(x)


class PrimusRtForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = PrimusRtConfig
    base_model_prefix = "model"
    _is_stateful = True
    _no_split_modules = ("Layer",)
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: PrimusRtConfig) -> None:
        super().__init__(config)
        self.model = Backbone(config.spec)
        self.lm_head = nn.Linear(config.spec["hidden_size"], config.spec["vocab_size"], False)
        # transformers 4 refuses a name here that no parameter has.
        biases = [name for name, _ in self.named_parameters() if name.endswith(SELECTION_BIAS)]
        self._keep_in_fp32_modules_strict = [SELECTION_BIAS] if biases else []
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.embeddings = value

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Past | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Each row is one document. Padding may come before or after it."""
        past = past_key_values or (Past() if use_cache else None)
        rows, tokens = input_ids.shape
        length = tokens + (past.length if past else 0)
        real = (input_ids.new_ones(rows, length) if attention_mask is None else attention_mask).bool()
        context = Context((real.cumsum(1) - 1).clamp(min=0)[:, -tokens:], real, past)
        hidden = self.model(input_ids, context)[:, -logits_to_keep:]
        logits = self.config.spec.get("logit_scale", 1) * self.lm_head(hidden)
        if past:
            past.length = length
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=past)
