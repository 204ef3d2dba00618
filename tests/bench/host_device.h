#pragma once

#include <utility>

#include "measure/device.h"

namespace wd::bench {

// The CPU's memory under a GPU's rule for coldness, with a clock that needs no waiting: a call takes kCallTime and a
// read kReadTime.
class HostDevice : public measure::Device {
 public:
  static constexpr double kCallTime = 8;
  static constexpr double kReadTime = 2;

  explicit HostDevice(size_t distance = 0) : distance_(distance) {}

  [[nodiscard]] std::string name() const override { return "host"; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] size_t free_bytes() const override { return size_t{100} * 1000 * 1000; }
  [[nodiscard]] size_t cold_distance() const override { return distance_; }
  measure::Memory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { cpu_->copy(to, from, bytes); }
  void fill(std::span<uint8_t> data, const measure::Palette& palette, uint64_t seed) override {
    cpu_->fill(data, palette, seed);
  }
  std::vector<double> time(measure::Repeats repeats, const std::function<void(int)>& call) override {
    time_ = kCallTime;
    for (int index = 0; index < repeats.calls; ++index) call(index);
    if (time_ == busy_time) {
      busy_ = true;
      busy_time = 0;
    }
    return {time_};
  }
  bool was_busy() override { return std::exchange(busy_, false); }
  [[nodiscard]] int read_shapes() const override { return 1; }
  void read(std::span<const uint8_t> /*data*/, int /*shape*/, bool /*overlap*/) override { time_ = kReadTime; }

  double busy_time = 0;  // the next timing that takes this long is disturbed

 private:
  std::unique_ptr<measure::Device> cpu_ = measure::open_cpu(1);
  size_t distance_;
  double time_ = 0;
  bool busy_ = false;
};

}  // namespace wd::bench
