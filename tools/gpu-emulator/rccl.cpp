// The part of rocm.cpp that is RCCL. A message is a file, so a send never waits, and every call ends before it returns.
// With EMULATED_FAULT set to ncclReduceScatter, that leaves out the last rank. With it set to
// ncclCommGetAsyncError, rank 1 hangs in its first reduce-scatter and reports a dead link.
#include <algorithm>
#include <atomic>
#include <thread>

namespace {

constexpr int SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6;
constexpr int NCCL_UINT8 = 1, NCCL_INT32 = 2, NCCL_BF16 = 9, NCCL_MAX = 2;

std::atomic<bool> is_link_dead;

struct UniqueId {
    char folder[128];
};

size_t size_of(int type) { return type == NCCL_UINT8 ? 1 : type == NCCL_BF16 ? 2 : 4; }

struct Comm {
    std::string prefix;
    int size, rank, splits = 0;
    std::map<int, int> sent, received;

    std::string path(int from, int to, int number) const {
        return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }
    void send(int peer, const void* bytes, size_t count) {
        const std::string file = path(rank, peer, sent[peer]++);
        std::ofstream(file + ".part").write(static_cast<const char*>(bytes), count);
        std::filesystem::rename(file + ".part", file);
    }
    std::string receive(int peer) {
        const std::string file = path(peer, rank, received[peer]++);
        while (!std::filesystem::exists(file)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const std::string bytes = read(file);
        return std::filesystem::remove(file), bytes;
    }
    // Sends each rank `count` bytes, `step` further on for each, and returns what each has sent this one.
    std::vector<std::string> exchange(const void* bytes, size_t count, size_t step = 0) {
        std::vector<std::string> parts;
        for (int peer = 0; peer < size; peer++) send(peer, static_cast<const char*>(bytes) + peer * step, count);
        for (int peer = 0; peer < size; peer++) parts.push_back(receive(peer));
        return parts;
    }
};

int reduce(const std::vector<std::string>& parts, void* result, size_t count, int type, int op) {
    const Layout layout{type == NCCL_BF16 ? BF16 : 0};
    for (size_t i = 0; i < count; i++) {
        double total = op == NCCL_MAX ? -INFINITY : 0;
        for (const std::string& part : parts) {
            const double x = type == NCCL_INT32 ? reinterpret_cast<const int*>(part.data())[i]
                                                : double(get(part.data(), layout, i, 0));
            total = op == NCCL_MAX ? std::max(total, x) : total + x;
        }
        if (type == NCCL_INT32) static_cast<int*>(result)[i] = total;
        else put(result, layout, i, 0, total);
    }
    return 0;
}

}  // namespace

extern "C" {

SUCCEED(ncclGroupStart)
SUCCEED(ncclGroupEnd)
SUCCEED(ncclCommDestroy)
SUCCEED(ncclCommAbort)

int ncclGetVersion(int* version) { return *version = 22705, 0; }
const char* ncclGetErrorString(int status) { return status == REMOTE_ERROR ? "remote error" : "invalid usage"; }
const char* ncclGetLastError(Comm*) { return is_link_dead ? "NET/IB: retries exceeded" : "Duplicate GPU detected"; }
int ncclCommGetAsyncError(Comm*, int* error) { return *error = is_link_dead ? REMOTE_ERROR : 0, 0; }

int ncclGetUniqueId(UniqueId* id) {
    strncpy(id->folder, (std::filesystem::temp_directory_path() / "rccl-XXXXXX").c_str(), sizeof id->folder - 1);
    return mkdtemp(id->folder) ? 0 : INVALID_USAGE;
}
int ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank, const unsigned* config) {
    if (config[2] != 0xcafebeef) return INVALID_USAGE;
    if (variable("HSA_NO_SCRATCH_RECLAIM") != "1") return SYSTEM_ERROR;  // As with older firmware.
    const int card = visible_cards().at(current_device);
    const auto cards = (*comm = new Comm{std::string(id.folder) + "/world", size, rank})->exchange(&card, sizeof card);
    return std::count(cards.begin(), cards.end(), cards[rank]) == 1 ? 0 : INVALID_USAGE;
}
// The keys are taken to count from 0 in each part.
int ncclCommSplit(Comm* comm, int color, int key, Comm** part, void*) {
    const auto colors = comm->exchange(&color, sizeof color);
    const int size = std::count(colors.begin(), colors.end(), colors[comm->rank]);
    return *part =
               new Comm{comm->prefix + "." + std::to_string(comm->splits++) + "." + std::to_string(color), size, key},
           0;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, Comm* comm) {
    return reduce(comm->exchange(from, count * size_of(type)), to, count, type, op);
}
int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, Comm* comm) {
    is_link_dead = variable("EMULATED_FAULT") == "ncclCommGetAsyncError" && comm->rank == 1;
    while (is_link_dead) std::this_thread::sleep_for(std::chrono::seconds(1));
    auto parts = comm->exchange(from, count * size_of(type), count * size_of(type));
    if (variable("EMULATED_FAULT") == __func__) parts.pop_back();
    return reduce(parts, to, count, type, op);
}
int ncclAllGather(const void* from, char* to, size_t count, int type, Comm* comm) {
    for (const std::string& part : comm->exchange(from, count * size_of(type))) to += part.copy(to, part.size());
    return 0;
}
int ncclSend(const void* from, size_t count, int type, int peer, Comm* comm) {
    return comm->send(peer, from, count * size_of(type)), 0;
}
int ncclRecv(char* to, size_t count, int type, int peer, Comm* comm) {
    return comm->receive(peer).copy(to, count * size_of(type)), 0;
}
}
